// The main loop on mma.sync, which every GPU from Ampere on has: a ring of stages, filled by cp.async or from registers.
#include "fragments.cuh"
#include "scheduler.cuh"
#include "shared_tile.cuh"

// One operand's LINES lines by BK terms of a stage, as 16-bit elements. Its rows run as the operand's memory does.
// A chunk is eight neighbours in a row; each of THREADS threads brings in every THREADS-th chunk.
template <int LINES, int BK, bool ALONG_K> struct StageOperand {
  static constexpr int ROW_CHUNKS = (ALONG_K ? BK : LINES) / 8, BYTES = 2 * LINES * BK;
  SharedTile<16 * ROW_CHUNKS> tile;

  INLINE void* chunk(u32 number) const { return tile.at(number / ROW_CHUNKS, number % ROW_CHUNKS * 16); }
  // 16 lines by 16 terms: as the fragment of an A or, with IS_B, as those of B for its first 8 lines and its second.
  template <bool IS_B> INLINE void read(u32 (&to)[4], u32 first_line, u32 first_term) const {
    const u32 lane = threadIdx.x % 32, low = lane & 8, high = lane / 16 * 8;
    const u32 line = first_line + (IS_B ? high : low), term = first_term + (IS_B ? low : high);
    if constexpr (ALONG_K) ldmatrix(to, tile.at(line + lane % 8, 2 * term));
    else ldmatrix_trans(to, tile.at(term + lane % 8, 2 * line));
  }
};

// A warp sums SLABS slabs of 16 rows, by COLUMNS columns of each of SIDES tiles of B. If CHAIN is not 0, the sums move
// into FLOAT totals every CHAIN steps, with `scales(step, slab)`.
//
// `fetch(step, stage)` starts a step's loads, and `deliver(stage)` writes those that went through registers.
template <class T, class A, class B, int BK, int STAGES, int SLABS, int COLUMNS, int SIDES, int CHAIN> struct MmaLoop {
  static constexpr int STAGE_BYTES = A::BYTES + SIDES * B::BYTES, PAIRS = SIDES * COLUMNS / 16, SUMS = 8 * PAIRS;
  struct Fragments { u32 a[SLABS][4], b[PAIRS][4]; };
  float sums[SLABS][SUMS] = {}, totals[SLABS][CHAIN ? SUMS : 1] = {};

  static INLINE A a_of(u8* stage) { return {{stage}}; }
  static INLINE B b_of(u8* stage, int side) { return {{stage + A::BYTES + side * B::BYTES}}; }

  INLINE auto& results() {
    if constexpr (CHAIN > 0) return totals;
    else return sums;
  }

  static INLINE void read(Fragments& to, u8* stage, u32 first_row, u32 first_column, int part) {
    FOR(slab, SLABS) a_of(stage).template read<false>(to.a[slab], first_row + 16 * slab, 16 * part);
    FOR(side, SIDES) FOR(i, COLUMNS / 16)
      b_of(stage, side).template read<true>(to.b[side * (COLUMNS / 16) + i], first_column + 16 * i, 16 * part);
  }

  INLINE void multiply(const Fragments& from) {
    FOR(slab, SLABS) FOR(j, 2 * PAIRS) {
      const u32* b = from.b[j / 2] + j % 2 * 2;
      mma_sync<T>(*(float (*)[4])(sums[slab] + 4 * j), from.a[slab], {b[0], b[1]});
    }
  }

  template <class Fetch, class Deliver, class Scales>
  INLINE void run(u8* ring, const Tile& tile, u32 first_row, u32 first_column, Fetch fetch, Deliver deliver, Scales scales) {
    _Pragma("unroll 1") for (int step = 0; step < STAGES - 1; ++step) {
      if (step < tile.steps) fetch(tile.first_step + step, ring + step * STAGE_BYTES), deliver(ring + step * STAGE_BYTES);
      cp_async_commit();
    }
    cp_async_wait<STAGES - 2>();
    __syncthreads();
    // Each 16 terms are read from shared memory while the 16 before them are multiplied.
    Fragments fragments[2];
    read(fragments[0], ring, first_row, first_column, 0);
    u32 reading = 0, writing = (STAGES - 1) * STAGE_BYTES;
    _Pragma("unroll 1") for (int step = 0; step < tile.steps; ++step) {
      const bool has_more = step + STAGES - 1 < tile.steps;
      FOR(part, BK / 16) {
        if (part == BK / 16 - 1) {
          if (has_more) deliver(ring + writing);
          cp_async_wait<STAGES - 2>();
          __syncthreads();
          writing = reading;
          reading = reading == (STAGES - 1) * STAGE_BYTES ? 0 : reading + STAGE_BYTES;
        }
        read(fragments[(part + 1) % 2], ring + reading, first_row, first_column, (part + 1) % (BK / 16));
        if (part == 0) {
          if (has_more) fetch(tile.first_step + step + STAGES - 1, ring + writing);
          cp_async_commit();
        }
        multiply(fragments[part % 2]);
      }
      if constexpr (CHAIN > 0) {
        if ((tile.first_step + step + 1) % CHAIN == 0 || step + 1 == tile.steps) FOR(slab, SLABS) {
          scales(tile.first_step + step, slab).promote(totals[slab], sums[slab]);
          FOR(i, SUMS) sums[slab][i] = 0;
        }
      }
    }
  }
};
