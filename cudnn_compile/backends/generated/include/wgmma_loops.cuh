// The main loops of a consumer warpgroup. Each sums one tile's steps for SLABS slabs of 64 rows, from `first_slab` on.
// A stage holds A, and B from B_OFFSET on. `Atom` is one WGMMA instruction, which has SUMS accumulators a thread.
//
// A loop calls `hooks.near_end()` a few steps before its last, and `hooks.issued()` once it has issued every WGMMA.
#include "pipeline.cuh"
#include "scheduler.cuh"
#include "wgmma_operands.cuh"

INLINE bool is_near_end(const Tile& tile, int step) { return step == (tile.steps > 6 ? tile.steps - 6 : 0); }

// Visits a box before the loop over the steps, so that the divisions in its coordinates are done once for a tile.
struct ComputeCorner {
  INLINE void operator()(const TensorMap&, int, int x, int y, int z, int w) const {
    compute_now(x), compute_now(y), compute_now(z), compute_now(w);
  }
};

// Tensor cores truncate as they add, so a long sum is cut into chains of steps, whose sums are added up in FLOAT.
struct OneChain { static constexpr bool SEVERAL = false; };
template <int LENGTH> struct EvenChains {
  static constexpr bool SEVERAL = true;
  static INLINE int length_from(int step) { return LENGTH; }
  static INLINE float scale_at(int step) { return 1; }
};

// Within a chain, each step's WGMMAs are issued before the last step's have finished.
template <class Atom, class A, class B, int B_OFFSET, int SLABS, class Chains> struct PipelinedLoop {
  static constexpr int SUMS = Atom::SUMS;
  float sums[SLABS][SUMS], totals[SLABS][Chains::SEVERAL ? SUMS : 1];

  INLINE auto& results() {
    if constexpr (Chains::SEVERAL) return totals;
    else return sums;
  }

  template <class Pipeline, class Hooks>
  INLINE void chain(Pipeline& pipeline, const Tile& tile, int first_slab, int begin, int end, const Hooks& hooks) {
    u32 previous = 0;
    _Pragma("unroll 1") for (int step = begin; step < end; ++step, pipeline.advance()) {
      const A a(pipeline.address(), first_slab);
      const B b(pipeline.address() + B_OFFSET);
      pipeline.consumer_wait();
      FOR(slab, SLABS) FOR(i, SUMS) fence_register(sums[slab][i]);
      wgmma_fence();
      FOR(d, 4) FOR(slab, SLABS) Atom::multiply(sums[slab], a.part(d, slab), b.part(d), (step - begin) | d);
      wgmma_commit();
      if (is_near_end(tile, step)) hooks.near_end();
      wgmma_wait<1>();
      if (step > begin) pipeline.consumer_release(previous);
      previous = pipeline.stage;
    }
    if (end == tile.steps) hooks.issued();
    wgmma_wait<0>();
    FOR(slab, SLABS) FOR(i, SUMS) fence_register(sums[slab][i]);
    pipeline.consumer_release(previous);
  }

  template <class Pipeline, class Hooks>
  INLINE void run(Pipeline& pipeline, const Tile& tile, int first_slab, const Hooks& hooks) {
    if constexpr (Chains::SEVERAL) {
      FOR(slab, SLABS) FOR(i, SUMS) totals[slab][i] = 0;
      _Pragma("unroll 1") for (int begin = 0, end; begin < tile.steps; begin = end) {
        end = min(begin + Chains::length_from(tile.first_step + begin), tile.steps);
        chain(pipeline, tile, first_slab, begin, end, hooks);
        FOR(slab, SLABS) FOR(i, SUMS) totals[slab][i] += sums[slab][i] * Chains::scale_at(tile.first_step + begin);
      }
    } else chain(pipeline, tile, first_slab, 0, tile.steps, hooks);
  }
};

// Waits for each slab's WGMMAs before it goes on, while the other warpgroup keeps the tensor cores busy. That lets it
// make A in registers and, if it PROMOTES, add each step's sums to FLOAT totals with `hooks.scales(step, slab)`.
template <class Atom, class A, class B, int B_OFFSET, int SLABS, bool PROMOTES> struct StepwiseLoop {
  static constexpr int SUMS = Atom::SUMS;
  float sums[SUMS], totals[SLABS][SUMS];

  INLINE auto& results() { return totals; }

  template <class Pipeline, class Hooks>
  INLINE void run(Pipeline& pipeline, const Tile& tile, int first_slab, const Hooks& hooks) {
    if (PROMOTES) FOR(slab, SLABS) FOR(i, SUMS) totals[slab][i] = 0;
    _Pragma("unroll 1") for (int step = 0; step < tile.steps; ++step, pipeline.advance()) {
      const B b(pipeline.address() + B_OFFSET);
      FOR(slab, SLABS) {
        const auto scales = hooks.scales(tile.first_step + step, slab);
        if (slab == 0) pipeline.consumer_wait();
        const A a(pipeline.address(), first_slab + slab);
        float (&into)[SUMS] = PROMOTES ? sums : totals[slab];
        FOR(i, SUMS) fence_register(into[i]);
        wgmma_fence();
        FOR(d, 4) Atom::multiply(into, a.part(d), b.part(d), PROMOTES ? d : step | d);
        wgmma_commit();
        if (slab == 0 && is_near_end(tile, step)) hooks.near_end();
        wgmma_wait<0>();
        FOR(i, SUMS) fence_register(into[i]);
        if (slab == SLABS - 1) pipeline.consumer_release(pipeline.stage);
        if constexpr (PROMOTES) scales.promote(totals[slab], sums);
      }
    }
    hooks.issued();
  }
};

template <class NearEnd, class Issued, class Scales> struct LoopHooks {
  NearEnd near_end;
  Issued issued;
  Scales scales;
};
template <class NearEnd, class Issued, class Scales> INLINE auto loop_hooks(NearEnd near_end, Issued issued, Scales scales) {
  return LoopHooks<NearEnd, Issued, Scales>{near_end, issued, scales};
}
