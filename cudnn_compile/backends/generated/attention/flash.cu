// Attention on tensor cores. A warp takes 16 rows and its part of each tile of keys: with many rows the warps share the
// keys, and with few they share the rows and join their results at the end. FP8 operands are widened in registers,
// and FLOAT ones are split there.
#include "float_fragments.cuh"
#include "fragments.cuh"
#if $in_cluster
#include "hopper.cuh"
#endif

$common
typedef $stored_type Stored;
typedef $type Element;
constexpr int THREADS = $threads, ROW_WARPS = BM / 16, KEY_WARPS = THREADS / 32 / ROW_WARPS, SPAN = BN / KEY_WARPS;
// The head sizes are padded with zeros, and the pitches keep a warp's reads in different banks.
constexpr int PADDED_D = $padded_d, PADDED_DV = $padded_dv, K_PITCH = $k_pitch, V_PITCH = $v_pitch, STAGES = $stages;
constexpr int COLUMNS = DV, PIECE = 16 / sizeof(Stored);
constexpr bool IS_FP8 = sizeof(Stored) == 1, IS_FLOAT = sizeof(Stored) == 4, PREFETCHES = $prefetches;

struct alignas(16) Stage { Stored k[BN][K_PITCH], v[BN][V_PITCH]; };
struct Results { float sums[KEY_WARPS][BM][PADDED_DV + 8], tops[KEY_WARPS][BM], totals[KEY_WARPS][BM]; };
static_assert(STAGES * sizeof(Stage) <= $room && (KEY_WARPS == 1 || sizeof(Results) <= $room));

// The products of the warp's queries with the SPAN rows of K from `k` on. A dot product may take its terms in any order,
// so a thread takes eight neighbours of Q and of K for several steps.
template <class S> INLINE void score_keys(float (&scores)[SPAN / 8][4], const Pack<S, 8> (&q)[PADDED_D / 32][2], const S (*k)[K_PITCH]) {
  const int lane = threadIdx.x % 32;
  FloatSums of_floats[SPAN / 8];
  FOR(c, PADDED_D / 32) FOR(n, SPAN / 8) {
    const auto own = load<8>(&k[8 * n + lane / 4][32 * c + lane % 4 * 8]);
    if constexpr (sizeof(S) == 4) FOR(s, 4) {
      FloatFragment<4> a;
      FOR(i, 4) a.set(i, q[c][i % 2][2 * s + i / 2]);
      of_floats[n].add(a, own[2 * s], own[2 * s + 1]);
    } else FOR(s, 2) {
      u32 a[4];
      FOR(i, 4) a[i] = pair_of<Element>(q[c][i % 2], 2 * s + i / 2);
      const u32 b[2] = {pair_of<Element>(own, 2 * s), pair_of<Element>(own, 2 * s + 1)};
      mma_sync<Element>(scores[n], a, b);
    }
  }
  if constexpr (IS_FLOAT) FOR(n, SPAN / 8) FOR(i, 4) scores[n][i] = of_floats[n][i];
}

// sums += weights times the SPAN rows of a FLOAT V from `v` on.
INLINE void weigh_floats(float (&sums)[PADDED_DV / 8][4], const float (&weights)[SPAN / 8][4], const Stored (*v)[V_PITCH]) {
  const int lane = threadIdx.x % 32;
  FloatFragment<4> a[SPAN / 8];
  FOR(s, SPAN / 8) FOR(i, 4) a[s].set(i, weights[s][i % 2 * 2 + i / 2]);
  FOR(n, PADDED_DV / 8) {
    FloatSums part;
    const auto value = [&](int s, int e) { return widen(v[8 * s + lane % 4 * 2 + e][8 * n + lane / 4]); };
    FOR(s, SPAN / 8) part.add(a[s], value(s, 0), value(s, 1));
    FOR(i, 4) sums[n][i] += part[i];
  }
}

// sums += weights (16 x 16) times the 16 rows of V from `v` on.
INLINE void weigh_values(float (&sums)[PADDED_DV / 8][4], const u32 (&weights)[4], const Stored (*v)[V_PITCH]) {
  const int lane = threadIdx.x % 32;
  FOR(n, PADDED_DV / (2 * PIECE)) {
    u32 words[4];
    ldmatrix_trans(words, &v[lane % 16][(2 * n + lane / 16) * PIECE]);
    FOR(i, 2) {
      if constexpr (IS_FP8) {
        // A word has two columns of two keys, so the even columns make one operand and the odd ones another.
        const u32 low = __byte_perm(words[2 * i], 0, 0x3120), high = __byte_perm(words[2 * i + 1], 0, 0x3120);
        FOR(odd, 2) {
          const u32 b[2] = {widen_pair<Element, Stored>(low, odd), widen_pair<Element, Stored>(high, odd)};
          mma_sync<Element>(sums[4 * n + 2 * i + odd], weights, b);
        }
      } else {
        const u32 b[2] = {words[2 * i], words[2 * i + 1]};
        mma_sync<Element>(sums[2 * n + i], weights, b);
      }
    }
  }
}
// The column of O that this thread has in `sums[n][e]`.
INLINE int column_of(int n, int e) {
  const int within = threadIdx.x % 4 * 2 + e;
  return IS_FP8 ? n / 2 * 16 + 2 * within + n % 2 : 8 * n + within;
}

// Nearly every block that mends only checks the draft, so more of them at once are worth some spills in the main loop.
constexpr int LEAST_RESIDENT = MENDS && PADDED_DV <= 128 ? 4 : 0;

extern "C" __global__ void $cluster_attribute __launch_bounds__(THREADS, LEAST_RESIDENT) $entry($parameters) {
  DYNAMIC_SHARED(memory);
  Stage* const stages = (Stage*)memory;
  Share share(blockIdx.x);
  $accessors
  const Count head = share.first_head;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, key_warp = warp / ROW_WARPS;
  const int rows[2] = {warp % ROW_WARPS * 16 + lane / 4, warp % ROW_WARPS * 16 + lane / 4 + 8};
  sequence.batch = share.batch;
  launch_dependents();
  if constexpr (PREFETCHES) {
    // L2 is coherent, so the first tile can start on its way there before the lengths are known.
    const auto key = [&](int row) { return min(share.slice * BN + row, KEYS - 1); };
    each_piece<THREADS, BN, D, 4 * PIECE>([&](int row, int d) { prefetch(k_at(head, key(row), d)); });
    each_piece<THREADS, BN, DV, 4 * PIECE>([&](int row, int d) { prefetch(v_at(head, key(row), d)); });
  }
  grid_dependency_wait();
  // Otherwise Q's loads need not wait for the lengths.
  constexpr bool LENGTHS_FIRST = PACKED_QUERIES || MENDS;
  if constexpr (LENGTHS_FIRST) read_sequence(share.find_sequence(query_offset));
  if (MENDS && take_draft(0)) return;

  Pack<Stored, 8> q[PADDED_D / 32][2] = {};
  FOR(c, PADDED_D / 32) FOR(h, 2) {
    const int d = 32 * c + lane % 4 * 8;
    if (d < D && share.query(rows[h]) < sequence.queries.owned)
      q[c][h] = load<8>(q_at(share.head(rows[h]), share.query(rows[h]), d));
  }
  if ($in_cluster) __syncwarp();  // or the compiler would put those loads off until K and V have arrived
  read_scalars();
  if constexpr (!LENGTHS_FIRST) read_sequence(share.batch);
  const Range keys = sequence.keys_seen_by(share.query(0), share.query(BM - 1));
  const Range seen[2] = {sequence.keys_seen_by(share.query(rows[0])), sequence.keys_seen_by(share.query(rows[1]))};
  const Count first_key = keys.begin + share.slice * BN, end = keys.end;
  // What lies past the end is not read: a weight of 0 would not hide a NaN.
  const auto fetch = [&](Stage& stage, Count first) {
    each_piece<THREADS, BN, PADDED_D, PIECE>([&](int row, int d) {
      const bool real = first + row < end && d < D;
      cp_async(&stage.k[row][d], real ? k_at(head, first + row, d) : k_at(head, 0, 0), real);
    });
    each_piece<THREADS, BN, PADDED_DV, PIECE>([&](int row, int d) {
      const bool real = first + row < end && d < DV;
      cp_async(&stage.v[row][d], real ? v_at(head, first + row, d) : v_at(head, 0, 0), real);
    });
    cp_async_commit();
  };
  if (first_key < end) fetch(stages[0], first_key);

  float sums[PADDED_DV / 8][4] = {}, totals[2], tops[2];
  FOR(h, 2) {
    tops[h] = key_warp == 0 ? first_top(rows[h]) : -INFINITE;
    totals[h] = HAS_SINK && lane % 4 == 0 && tops[h] > -INFINITE;
  }
  int turn = 0;
  for (Count first = first_key; first < end; first += SLICES * BN, turn ^= STAGES - 1) {
    cp_async_wait<0>();
    __syncthreads();
    if (STAGES > 1 && first + SLICES * BN < end) fetch(stages[turn ^ 1], first + SLICES * BN);
    const Stage& stage = stages[turn];
    float scores[SPAN / 8][4] = {};
    score_keys(scores, q, &stage.k[key_warp * SPAN]);
    const int drawn_row = warp % ROW_WARPS * 16 + lane % 16;
    const KeptByQuery<SPAN> kept(
        scalars, score_position(batch, share.head(drawn_row), share.query(drawn_row), first + key_warp * SPAN));
    FOR(h, 2) {
      const Count own_head = share.head(rows[h]), query = share.query(rows[h]);
      const auto key = [&](int n, int e) { return first + key_warp * SPAN + 8 * n + lane % 4 * 2 + e; };
      const auto is_seen = [&](Count key) { return key < seen[h].end && (!HAS_LEFT_BOUND || key >= seen[h].begin); };
      float top = tops[h];
      FOR(n, SPAN / 8) FOR(e, 2) {
        float& score = scores[n][2 * h + e];
        score = is_seen(key(n, e)) ? score_of(score, own_head, query, key(n, e)).value : -INFINITE;
        top = fmaxf(top, score);
      }
      FOR(step, 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, 1 << step));
      const float fade = quick_exp(tops[h] - offset_for(top));
      tops[h] = top, totals[h] *= fade;
      FOR(n, PADDED_DV / 8) FOR(e, 2) sums[n][2 * h + e] *= fade;
      FOR(n, SPAN / 8) FOR(e, 2) {
        float& weight = scores[n][2 * h + e];
        totals[h] += weight = quick_exp(weight - offset_for(top));
        if (!kept.at(h, n, e)) weight = 0;
        if (is_seen(key(n, e))) weight *= given_mask(own_head, query, key(n, e));
      }
    }
    if constexpr (IS_FLOAT) weigh_floats(sums, scores, &stage.v[key_warp * SPAN]);
    else FOR(s, SPAN / 16) {
      u32 weights[4];
      FOR(i, 4) weights[i] = pack_pair<Element>(scores[2 * s + i / 2][i % 2 * 2], scores[2 * s + i / 2][i % 2 * 2 + 1]);
      weigh_values(sums, weights, &stage.v[key_warp * SPAN + 16 * s]);
    }
  }
  FOR(h, 2) FOR(step, 2) totals[h] += __shfl_xor_sync(~0u, totals[h], 1 << step);
  FOR(n, PADDED_DV / 8) FOR(i, 4) sums[n][i] *= scalars.value_scale * scalars.dropout_scale;

  if constexpr (KEY_WARPS == 1) {
    FOR(h, 2) if (share.query(rows[h]) < sequence.queries.owned) FOR(n, DV / 8) FOR(e, 2)
      finish(share.head(rows[h]), share.query(rows[h]), column_of(n, e), sums[n][2 * h + e], tops[h], totals[h]);
  } else {
    Results& results = *(Results*)memory;
    const Count ROWS = QUERY_ROWS * GROUP;
    __syncthreads();
    FOR(h, 2) if (rows[h] < ROWS) {
      if (lane % 4 == 0) results.tops[key_warp][rows[h]] = tops[h], results.totals[key_warp][rows[h]] = totals[h];
      FOR(n, DV / 8) FOR(e, 2) results.sums[key_warp][rows[h]][column_of(n, e)] = sums[n][2 * h + e];
    }
    __syncthreads();
    const int ELEMENTS = (ROWS < BM ? ROWS : BM) * DV;
    _Pragma("unroll 4") for (int i = threadIdx.x; i < ELEMENTS; i += THREADS) {
      const int row = i / DV, d = i % DV;
      float top = -INFINITE, sum = 0, total = 0;
      FOR(w, KEY_WARPS) top = fmaxf(top, results.tops[w][row]);
      FOR(w, KEY_WARPS) {
        const float fade = quick_exp(results.tops[w][row] - offset_for(top));
        sum += fade * results.sums[w][row][d], total += fade * results.totals[w][row];
      }
      const float joined[4] = {sum, top, total};
      if ($in_cluster) store((float*)(&results + 1) + 4 * i, joined);
      else finish(share.head(row), share.query(row), d, sum, top, total);
    }
#if $in_cluster
    // The slices are the blocks of a cluster. Each joins a share of the elements, which spares merge.cu's launch.
    const int OWN = (ELEMENTS - 1) / SLICES + 1;
    static_assert($most_elements <= SLICES * THREADS && sizeof(Results) + 16 * $most_elements <= $room);
    const u32 joined = (u32)__cvta_generic_to_shared(memory) + sizeof(Results);
    cluster_sync();
    const int i = share.slice * OWN + threadIdx.x;
    const bool is_own = threadIdx.x < OWN && i < ELEMENTS;
    float parts[SLICES][4], top = -INFINITE, sum = 0, total = 0;
    if (is_own) {
      FOR(slice, SLICES) load_from_block(parts[slice], joined + 16 * i, slice);
      FOR(slice, SLICES) top = fmaxf(top, parts[slice][1]);
      FOR(slice, SLICES) {
        const float fade = quick_exp(parts[slice][1] - offset_for(top));
        sum += fade * parts[slice][0], total += fade * parts[slice][2];
      }
    }
    cluster_arrive();
    if (is_own) finish(share.head(i / DV), share.query(i / DV), i % DV, sum, top, total);
    cluster_wait();  // a block's shared memory must outlast the others' reads
#endif
  }
  report_maxima();
}
