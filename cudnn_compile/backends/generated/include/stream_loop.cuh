// The main loop of a product with few rows, which is bound by reading B. Both operands run along K.
//
// They reach shared memory as they are stored, through a ring of stages that cp.async fills, and are widened or unpacked
// on the way into fragments. Each warp has lines of B to itself, and all share A. B is the tensor cores' first operand,
// since that has 16 lines while the second has only 8.
#include "fragments.cuh"
#include "scheduler.cuh"

// LINES lines of TERMS terms in a stage. Four lanes read 32 terms of a line, which permutes those, but in A and B alike.
template <class Stored, int LINES, int TERMS> struct StreamedOperand {
  typedef Pack<Stored, 8> Piece;
  static constexpr int ROW_CHUNKS = TERMS / 8 * sizeof(Piece) / 16;
  static constexpr int PITCH = 16 * ROW_CHUNKS + 4 * sizeof(Piece), BYTES = LINES * PITCH;  // padded against conflicts
  u8* start;

  INLINE void* chunk(u32 line, u32 number) const { return start + line * PITCH + 16 * number; }
  INLINE Piece piece(u32 line, int first_term) const {
    return ((const Piece*)(start + line * PITCH))[first_term / 8 + threadIdx.x % 4];
  }
};

// A warp takes SLABS slabs of 16 lines. Each GROUP of terms is summed apart, then scaled and added to `totals`.
//
// `fetch(step, stage)` starts a step's copies. `load_scales(step)` returns the step's scales as they are stored, a step
// before `factor(scales, group, slab, octet, i)` needs them for the sum `i`.
// With HAS_OFFSETS, `offset(scales, group, slab, i)` is added to each of B's scaled terms, by way of A's sums over the group.
template <class T, class StoredA, class StoredB, int ROWS, int WARPS, int SLABS, int TERMS, int GROUP, int STAGES,
          bool HAS_OFFSETS>
struct StreamLoop {
  typedef StreamedOperand<StoredA, ROWS, TERMS> A;
  typedef StreamedOperand<StoredB, WARPS * SLABS * 16, TERMS> B;
  static constexpr int OCTETS = (ROWS + 7) / 8, STAGE_BYTES = A::BYTES + B::BYTES;
  typedef float Sums[SLABS][OCTETS][4];
  Sums totals = {};

  static INLINE A a_of(u8* stage) { return {stage}; }
  static INLINE B b_of(u8* stage) { return {stage + A::BYTES}; }

  // Slab `s` of warp `w` is the lines from 16 * (s * WARPS + w) on. A row past the last repeats that, and is not stored.
  static INLINE void add_32_terms(Sums& sums, float (&row_sums)[OCTETS][4], u8* stage, int first_term) {
    const u32 quad = threadIdx.x % 32 / 4, warp = threadIdx.x / 32;
    typename A::Piece a[OCTETS];
    FOR(octet, OCTETS) a[octet] = a_of(stage).piece(min(8 * octet + quad, ROWS - 1u), first_term);
    if constexpr (HAS_OFFSETS) {
      const u32 ones = pack_pair<T>(1, 1);
      FOR(half, 2) FOR(octet, OCTETS)
        mma_sync<T>(row_sums[octet], {ones, ones, ones, ones}, {pair_of<T>(a[octet], 2 * half), pair_of<T>(a[octet], 2 * half + 1)});
    }
    FOR(slab, SLABS) {
      const u32 line = 16 * (slab * WARPS + warp) + quad;
      const auto upper = b_of(stage).piece(line, first_term), lower = b_of(stage).piece(line + 8, first_term);
      FOR(half, 2) {
        const int first = 2 * half, second = first + 1;
        const u32 b[4] = {pair_of<T>(upper, first), pair_of<T>(lower, first), pair_of<T>(upper, second), pair_of<T>(lower, second)};
        FOR(octet, OCTETS) mma_sync<T>(sums[slab][octet], b, {pair_of<T>(a[octet], first), pair_of<T>(a[octet], second)});
      }
    }
  }

  template <class Fetch, class LoadScales, class Factor, class Offset>
  INLINE void run(u8* ring, const Tile& tile, Fetch fetch, LoadScales load_scales, Factor factor, Offset offset) {
    _Pragma("unroll 1") for (int step = 0; step < STAGES - 1; ++step) {
      if (step < tile.steps) fetch(tile.first_step + step, ring + step * STAGE_BYTES);
      cp_async_commit();
    }
    auto next_scales = load_scales(tile.first_step);
    u32 reading = 0, writing = (STAGES - 1) * STAGE_BYTES;
    _Pragma("unroll 1") for (int step = 0; step < tile.steps; ++step) {
      cp_async_wait<STAGES - 2>();
      __syncthreads();  // this step's stage is full, and every warp is done with the one before
      if (step + STAGES - 1 < tile.steps) fetch(tile.first_step + step + STAGES - 1, ring + writing);
      cp_async_commit();
      const auto scales = next_scales;
      if (step + 1 < tile.steps) next_scales = load_scales(tile.first_step + step + 1);
      FOR(group, TERMS / GROUP) {
        Sums sums = {};
        float row_sums[OCTETS][4] = {};
        FOR(part, GROUP / 32) add_32_terms(sums, row_sums, ring + reading, group * GROUP + 32 * part);
        FOR(slab, SLABS) FOR(octet, OCTETS) FOR(i, 4)
          totals[slab][octet][i] += sums[slab][octet][i] * factor(scales, group, slab, octet, i);
        if constexpr (HAS_OFFSETS) {
          FOR(slab, SLABS) FOR(octet, OCTETS) FOR(i, 4) totals[slab][octet][i] += row_sums[octet][i] * offset(scales, group, slab, i);
        }
      }
      writing = reading;
      reading = reading == (STAGES - 1) * STAGE_BYTES ? 0 : reading + STAGE_BYTES;
    }
  }
};
