// 16-bit attention on tensor cores. A warp takes 16 rows and its part of each tile of keys: with many rows the warps
// share the keys, and with few they share the rows and join their results at the end.
#include "fragments.cuh"

$common
typedef $type Element;
constexpr int THREADS = $threads, ROW_WARPS = BM / 16, KEY_WARPS = THREADS / 32 / ROW_WARPS, SPAN = BN / KEY_WARPS;
// The head sizes are padded with zeros, and the pitches keep a warp's reads in different banks.
constexpr int PADDED_D = $padded_d, PADDED_DV = $padded_dv, K_PITCH = $k_pitch, V_PITCH = $v_pitch, STAGES = $stages;

struct alignas(16) Stage { Element k[BN][K_PITCH], v[BN][V_PITCH]; };
struct Results { float sums[KEY_WARPS][BM][PADDED_DV + 8], tops[KEY_WARPS][BM], totals[KEY_WARPS][BM]; };
static_assert(STAGES * sizeof(Stage) <= $room && (KEY_WARPS == 1 || sizeof(Results) <= $room));

INLINE float quick_exp(float x) { return quick_exp2(x * 1.44269504f); }

// Calls `visit(row, column)` for this thread's share of a tile's pieces, which are STEP elements long.
template <int WIDTH, int STEP, class Visit> INLINE void each_piece(Visit visit) {
  constexpr int PIECES = (WIDTH + STEP - 1) / STEP;
  FOR(i, (BN * PIECES + THREADS - 1) / THREADS) {
    const int piece = i * THREADS + threadIdx.x;
    if (BN * PIECES % THREADS == 0 || piece < BN * PIECES) visit(piece / PIECES, piece % PIECES * STEP);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) $entry($parameters) {
  DYNAMIC_SHARED(memory);
  Stage* const stages = (Stage*)memory;
  Share share(blockIdx.x);
  $accessors
  const auto finish = [&](Count head, Count query, int d, Sum sum, Sum top, Sum total) {
    $finish
  };
  const Count head = share.first_head;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, key_warp = warp / ROW_WARPS;
  const int rows[2] = {warp % ROW_WARPS * 16 + lane / 4, warp % ROW_WARPS * 16 + lane / 4 + 8};
  launch_dependents();
  if constexpr (SLICES > 1) {
    // L2 is coherent, so the first tile can start on its way there before the lengths are known.
    const auto key = [&](int row) { return min(share.first_key + row, KEYS - 1); };
    each_piece<D, 32>([&](int row, int d) { prefetch(k_at(head, key(row), d)); });
    each_piece<DV, 32>([&](int row, int d) { prefetch(v_at(head, key(row), d)); });
  }
  grid_dependency_wait();

  // A dot product may take its terms in any order, so a thread takes eight neighbours of Q and of K for two steps.
  Pack<Element, 8> q[PADDED_D / 32][2] = {};
  FOR(c, PADDED_D / 32) FOR(h, 2) {
    const int d = 32 * c + lane % 4 * 8;
    if (d < D && share.query(rows[h]) < QUERIES) q[c][h] = load<8>(q_at(share.head(rows[h]), share.query(rows[h]), d));
  }
  const float scale = read_scale();
  read_lengths();
  const Count end = share.seen_by_any(), seen[2] = {share.seen(share.query(rows[0])), share.seen(share.query(rows[1]))};
  // What lies past the end is not read: a weight of 0 would not hide a NaN.
  const auto fetch = [&](Stage& stage, Count first) {
    each_piece<PADDED_D, 8>([&](int row, int d) {
      const bool real = first + row < end && d < D;
      cp_async(&stage.k[row][d], real ? k_at(head, first + row, d) : k_at(head, 0, 0), real);
    });
    each_piece<PADDED_DV, 8>([&](int row, int d) {
      const bool real = first + row < end && d < DV;
      cp_async(&stage.v[row][d], real ? v_at(head, first + row, d) : v_at(head, 0, 0), real);
    });
    cp_async_commit();
  };
  if (share.first_key < end) fetch(stages[0], share.first_key);

  float sums[PADDED_DV / 8][4] = {}, totals[2] = {}, tops[2] = {-INFINITE, -INFINITE};
  int turn = 0;
  for (Count first = share.first_key; first < end; first += SLICES * BN, turn ^= STAGES - 1) {
    cp_async_wait<0>();
    __syncthreads();
    if (STAGES > 1 && first + SLICES * BN < end) fetch(stages[turn ^ 1], first + SLICES * BN);
    const Stage& stage = stages[turn];
    float scores[SPAN / 8][4] = {};
    FOR(c, PADDED_D / 32) FOR(n, SPAN / 8) {
      const auto k = load<8>(&stage.k[key_warp * SPAN + 8 * n + lane / 4][32 * c + lane % 4 * 8]);
      FOR(s, 2) {
        const u32 a[4] = {q[c][0].words[2 * s], q[c][1].words[2 * s], q[c][0].words[2 * s + 1], q[c][1].words[2 * s + 1]};
        const u32 b[2] = {k.words[2 * s], k.words[2 * s + 1]};
        mma_sync<Element>(scores[n], a, b);
      }
    }
    FOR(h, 2) {
      float top = tops[h];
      FOR(n, SPAN / 8) FOR(e, 2) {
        const Count key = first + key_warp * SPAN + 8 * n + lane % 4 * 2 + e;
        float& score = scores[n][2 * h + e];
        score = key < seen[h] ? score * scale + bias(share.head(rows[h]), share.query(rows[h]), key) : -INFINITE;
        top = fmaxf(top, score);
      }
      FOR(step, 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, 1 << step));
      const float fade = quick_exp(tops[h] - offset_for(top));
      tops[h] = top, totals[h] *= fade;
      FOR(n, PADDED_DV / 8) FOR(e, 2) sums[n][2 * h + e] *= fade;
      FOR(n, SPAN / 8) FOR(e, 2) totals[h] += scores[n][2 * h + e] = quick_exp(scores[n][2 * h + e] - offset_for(top));
    }
    FOR(s, SPAN / 16) {
      u32 weights[4];
      FOR(i, 4) weights[i] = pack_pair<Element>(scores[2 * s + i / 2][i % 2 * 2], scores[2 * s + i / 2][i % 2 * 2 + 1]);
      FOR(n, PADDED_DV / 16) {
        u32 v[4];
        ldmatrix_trans(v, &stage.v[key_warp * SPAN + 16 * s + lane % 16][16 * n + lane / 16 * 8]);
        FOR(i, 2) {
          const u32 b[2] = {v[2 * i], v[2 * i + 1]};
          mma_sync<Element>(sums[2 * n + i], weights, b);
        }
      }
    }
  }
  FOR(h, 2) FOR(step, 2) totals[h] += __shfl_xor_sync(~0u, totals[h], 1 << step);

  if constexpr (KEY_WARPS == 1) {
    FOR(h, 2) if (share.query(rows[h]) < QUERIES) FOR(n, DV / 8) FOR(e, 2)
      finish(share.head(rows[h]), share.query(rows[h]), 8 * n + lane % 4 * 2 + e, sums[n][2 * h + e], tops[h], totals[h]);
  } else {
    Results& results = *(Results*)memory;
    __syncthreads();
    FOR(h, 2) if (rows[h] < ROWS) {
      if (lane % 4 == 0) results.tops[key_warp][rows[h]] = tops[h], results.totals[key_warp][rows[h]] = totals[h];
      FOR(n, DV / 8) FOR(e, 2) results.sums[key_warp][rows[h]][8 * n + lane % 4 * 2 + e] = sums[n][2 * h + e];
    }
    __syncthreads();
    _Pragma("unroll 4") for (int i = threadIdx.x; i < (ROWS < BM ? ROWS : BM) * DV; i += THREADS) {
      const int row = i / DV, d = i % DV;
      float top = -INFINITE, sum = 0, total = 0;
      FOR(w, KEY_WARPS) top = fmaxf(top, results.tops[w][row]);
      FOR(w, KEY_WARPS) {
        const float fade = quick_exp(results.tops[w][row] - offset_for(top));
        sum += fade * results.sums[w][row][d], total += fade * results.totals[w][row];
      }
      if (share.query(row) < QUERIES) finish(share.head(row), share.query(row), d, sum, top, total);
    }
  }
}
