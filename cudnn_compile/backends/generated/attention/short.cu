// Attention over so few keys that a head's K and V stay in shared memory, on Hopper's tensor cores.
//
// Each of a block's warpgroups takes 64 of its BM rows at a time, with Q in registers, and goes over the keys in CHUNKS
// of BN. Between barriers they run apart, so that one's softmax overlaps the WGMMAs of others. If there are more SHARES
// of BM rows than blocks, a block has two stages, and loads the keys of its next share meanwhile.
#include "hopper.cuh"
#include "wgmma_operands.cuh"

$common
namespace scoring { $scoring_atom }
namespace weighing { $weighing_atom }
typedef $type Element;
constexpr int THREADS = $threads, WARPGROUPS = THREADS / 128, CHUNKS = $chunks, STAGES = $stages;
// K and V lie in panels of 64 columns, which are padded with zeros.
constexpr int K_PANELS = (D + 63) / 64, V_PANELS = (DV + 63) / 64, PANEL_BYTES = CHUNKS * BN * 128, STEPS = (D + 15) / 16;
constexpr bool SCALES_LATE = $scales_late;  // the scale is positive and nothing is added, so the exponent can take it
constexpr u32 STAGE_BYTES = (K_PANELS + V_PANELS) * PANEL_BYTES;

extern "C" __global__ void __launch_bounds__(THREADS, $resident) $entry($parameters) {
  DYNAMIC_SHARED(memory);
  const u32 first_stage = (u32)__cvta_generic_to_shared(memory) + 1023 & ~1023u;
  Share share(blockIdx.x);
  $accessors
  const auto bias_pair = [&](Count head, Count query, Count key) { return $bias_pair; };
  // Warps take turns with the last rows of a tile, which may be idle, since each stays on one scheduler.
  const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0), warpgroup = warp / 4;
  const int warp_row = (warp + blockIdx.x + warpgroup) % 4 * 16;
  grid_dependency_wait();
  launch_dependents();
  const u32 SHARES = $shares;
  if ($may_lack_shares && blockIdx.x >= SHARES) return;
  read_scalars();

  // Makes `share` and `sequence` those of this number.
  const auto turn_to = [&](u32 number) {
    share = Share(number);
    read_sequence(share.find_sequence(query_offset));
  };
  // What lies past the end is not read: a weight of 0 would not hide a NaN.
  const auto ask_for_keys = [&](u32 stage) {
    const Count end = sequence.keys_seen_by(share.query(0), share.query(BM - 1)).end;
    const auto copy = [&](u32 start, int panel, int width, auto at) {
      const SharedTile<128> tile{(u8*)__cvta_shared_to_generic(start + panel * PANEL_BYTES)};
      each_piece<THREADS, CHUNKS * BN, 64, 8>([&](int key, int column) {
        if ($may_lack_chunks && key >= BN && key / BN * BN >= end) return;
        const bool real = key < end && 64 * panel + column < width;
        cp_async(tile.at(key, 2 * column), at(share.first_head, real ? key : 0, real ? 64 * panel + column : 0), real);
      });
    };
    FOR(panel, K_PANELS) copy(stage, panel, D, k_at);
    FOR(panel, V_PANELS) copy(stage + K_PANELS * PANEL_BYTES, panel, DV, v_at);
    cp_async_commit();
  };
  u32 q[STEPS][4];
  const auto ask_for_q = [&](int first_row) {
    FOR(h, 2) {
      const int row = first_row + warp_row + lane / 4 + 8 * h;
      const bool real = row < BM && share.query(row) < sequence.queries.used;
      const Element* const from = q_at(share.head(row), share.query(row), lane % 4 * 2);
      FOR(i, 2 * STEPS) q[i / 2][i % 2 * 2 + h] = load_if(real && 8 * i < D, (const u32*)(from + 8 * i));
    }
  };
  const auto prefetch_q = [&](int first_row) {
    each_piece<THREADS, BM, D, 32>([&](int row, int d) {
      if (row >= first_row && share.query(row) < sequence.queries.used) prefetch(q_at(share.head(row), share.query(row), d));
    });
  };

  const float to_exponent = (SCALES_LATE ? scalars.scale : 1) * 1.44269504f;
  const auto attend = [&](u32 k_start) {
    const u32 v_start = k_start + K_PANELS * PANEL_BYTES;
    _Pragma("unroll 1")
    for (int first_row = 64 * warpgroup; first_row < BM && share.query(first_row) < sequence.queries.owned; first_row += 64 * WARPGROUPS) {
      const int rows[2] = {first_row + warp_row + lane / 4, first_row + warp_row + lane / 4 + 8};
      const bool is_idle = share.query(first_row + warp_row) >= sequence.queries.owned;
      const Range keys = sequence.keys_seen_by(share.query(first_row), share.query(first_row + 63));
      // An unused row sees the keys of the last used one, which spares it a mask. Its result is dropped.
      const auto seen_by = [&](int h) { return sequence.keys_seen_by(max(min(share.query(rows[h]), sequence.queries.used - 1), (Count)0)); };
      float sums[V_PANELS][32], tops[2] = {-INFINITE, -INFINITE}, totals[2] = {};
      if constexpr (CHUNKS > 1) FOR(panel, V_PANELS) FOR(i, 32) sums[panel][i] = 0;

      const auto take_chunk = [&](int first, bool is_last) {
        float scores[BN / 2];
        FOR(step, STEPS) FOR(i, 4) fence_register(q[step][i]);
        wgmma_fence();
        FOR(step, STEPS) {
          const SharedOperand<true> k(k_start + step / 4 * PANEL_BYTES + first * 128);
          scoring::Atom::multiply(scores, q[step], k.part(step % 4), step);
        }
        wgmma_commit();
        const auto key = [&](int n) { return first + 8 * n + lane % 4 * 2; };
        decltype(bias_pair(0, 0, 0)) biases[2][BN / 8];
        FOR(h, 2) FOR(n, BN / 8) biases[h][n] = bias_pair(share.head(rows[h]), min(share.query(rows[h]), QUERIES - 1), key(n));
        wgmma_wait<0>();
        FOR(i, BN / 2) fence_register(scores[i]);
        if (is_last && !HAS_BIAS) ask_for_q(first_row + 64 * WARPGROUPS);

        if (!is_idle) FOR(h, 2) {
          const auto score = [&](int n, int e) -> float& { return scores[4 * n + 2 * h + e]; };
          if constexpr (!SCALES_LATE) FOR(n, BN / 8) FOR(e, 2) score(n, e) = score(n, e) * scalars.scale + biases[h][n][e];
          const Range seen = seen_by(h);
          if (seen.begin > first || seen.end < first + BN) FOR(n, BN / 8) FOR(e, 2) {
            const bool may_be_hidden = $has_masks || (CHUNKS - 1) * BN + 8 * n + 8 > KEYS;
            if (may_be_hidden && !seen.has(key(n) + e)) score(n, e) = -INFINITE;
          }
          float halves[2] = {tops[h], tops[h]};  // two chains of each kind, so that neither waits for itself
          FOR(n, BN / 8) FOR(e, 2) halves[e] = fmaxf(halves[e], score(n, e));
          float top = fmaxf(halves[0], halves[1]);
          FOR(step, 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, 1 << step));
          const float offset = offset_for(top), fade = CHUNKS > 1 ? quick_exp2((tops[h] - offset) * to_exponent) : 0;
          if constexpr (CHUNKS > 1) FOR(panel, V_PANELS) FOR(n, 8) FOR(e, 2) sums[panel][4 * n + 2 * h + e] *= fade;
          halves[0] = totals[h] * fade, halves[1] = 0;
          FOR(n, BN / 8) FOR(e, 2) {
            float& weight = score(n, e);
            weight = quick_exp2(SCALES_LATE ? weight * to_exponent - offset * to_exponent : (weight - offset) * to_exponent);
            halves[e] += weight;
          }
          tops[h] = top, totals[h] = halves[0] + halves[1];
        }
        if (is_last && HAS_BIAS) ask_for_q(first_row + 64 * WARPGROUPS);  // a wait for the bias would have waited for it

        u32 weights[BN / 16][4];
        FOR(step, BN / 16) FOR(i, 4) {
          weights[step][i] = pack_pair<Element>(scores[8 * step + 2 * i], scores[8 * step + 2 * i + 1]);
          fence_register(weights[step][i]);
        }
        if constexpr (CHUNKS > 1) FOR(panel, V_PANELS) FOR(i, 32) fence_register(sums[panel][i]);
        wgmma_fence();
        FOR(step, BN / 16) FOR(panel, V_PANELS) {
          const SharedOperand<false> v(v_start + panel * PANEL_BYTES + first * 128);
          weighing::Atom::multiply(sums[panel], weights[step], v.part(step), CHUNKS > 1 || step);
        }
        wgmma_commit();
        wgmma_wait<0>();
        FOR(panel, V_PANELS) FOR(i, 32) fence_register(sums[panel][i]);
      };
      // There is always one chunk, even where no key is seen.
      const int last = CHUNKS > 1 ? max((int)keys.end - 1, 0) / BN : 0;
      _Pragma("unroll 1") for (int chunk = min((int)keys.begin / BN, last); chunk <= last; ++chunk) take_chunk(chunk * BN, chunk == last);

      if (is_idle) continue;
      FOR(panel, V_PANELS) FOR(half, 2) exchange_runs(sums[panel] + 16 * half);
      FOR(h, 2) {
        FOR(step, 2) totals[h] += __shfl_xor_sync(~0u, totals[h], 1 << step);
        const Count head = share.head(rows[h]), query = share.query(rows[h]), row = sequence.queries.first + query;
        const bool is_used = query < sequence.queries.used;
        const float total = is_used ? totals[h] : 0, inverse = quick_reciprocal(total);
        const float top = is_used ? tops[h] * (SCALES_LATE ? scalars.scale : 1) : -INFINITE;
        const auto result = [&](int u, int e) {
          return total == 0 ? 0 : sums[u / 2][u % 2 * 16 + e / 2 * 4 + 2 * h + e % 2] * inverse;
        };
        if (query < sequence.queries.owned) {
          $finish
        }
      }
    }
  };

  turn_to(blockIdx.x);
  ask_for_q(64 * warpgroup);
  __syncwarp();  // or the compiler would put those loads off until the copies have arrived
  ask_for_keys(first_stage);
  if constexpr (BM > 64 * WARPGROUPS) prefetch_q(64 * WARPGROUPS);
  _Pragma("unroll 1") for (u32 number = blockIdx.x, stage = 0;; stage ^= 1) {
    cp_async_wait<0>();
    fence_for_wgmma();
    __syncthreads();  // this stage is full, and every warp is done with the other
    const u32 next = number + $grid;
    const bool has_next = STAGES > 1 && next < SHARES;
    if (has_next) {
      turn_to(next);
      ask_for_keys(first_stage + (stage ^ 1) * STAGE_BYTES);
      prefetch_q(0);
      turn_to(number);
    }
    attend(first_stage + stage * STAGE_BYTES);
    if (!has_next) break;
    turn_to(number = next);
    ask_for_q(64 * warpgroup);
  }
}
