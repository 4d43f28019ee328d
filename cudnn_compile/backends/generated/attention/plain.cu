// Attention for any strides and types, on the CUDA cores, with a running softmax over tiles of keys.
// The threads are 16 by 16. Each holds TM rows: TN scores of each, and TV of the block's columns of O.
$common
constexpr int STEP = 16, TM = BM / 16, TN = BN / 16, TV = $tv, BV = 16 * TV, COLUMN_TILES = (DV + BV - 1) / BV;

struct alignas(16) Tiles { Sum q[STEP][BM + 4], k[STEP][BN + 4], weights[BN][BM + 4], v[STEP][BV]; };

extern "C" __global__ void __launch_bounds__(256) $entry($parameters) {
  DYNAMIC_SHARED(memory);
  Tiles& tiles = *(Tiles*)memory;
  Share share(blockIdx.x / COLUMN_TILES);
  $accessors
  const auto finish = [&](Count head, Count query, int d, Sum sum, Sum top, Sum total) {
    $finish
  };
  const int across = threadIdx.x % 16, down = threadIdx.x / 16, first_column = blockIdx.x % COLUMN_TILES * BV;
  launch_dependents();
  grid_dependency_wait();
  read_lengths();
  const Count end = share.seen_by_any();
  const Sum scale = read_scale();
  Sum sums[TM][TV] = {}, totals[TM] = {}, tops[TM];
  FOR(i, TM) tops[i] = -INFINITE;

  for (Count first = share.first_key; first < end; first += SLICES * BN) {
    Sum scores[TM][TN] = {};
    for (int depth = 0; depth < D; depth += STEP) {
      const int d = depth + across;
      __syncthreads();
      FOR(i, TM) {
        const int row = down + 16 * i;
        const bool real = d < D && share.query(row) < QUERIES;
        tiles.q[across][row] = real ? (Sum)widen(*q_at(share.head(row), share.query(row), d)) : 0;
      }
      FOR(j, TN) {
        const Count key = first + down + 16 * j;
        tiles.k[across][down + 16 * j] = d < D && key < end ? (Sum)widen(*k_at(share.first_head, key, d)) : 0;
      }
      __syncthreads();
      _Pragma("unroll 4") for (int s = 0; s < STEP; ++s)
        FOR(i, TM) FOR(j, TN) scores[i][j] += tiles.q[s][down * TM + i] * tiles.k[s][across * TN + j];
    }
    FOR(i, TM) {
      const int row = down * TM + i;
      const Count query = share.query(row), seen = share.seen(query);
      Sum top = tops[i];
      FOR(j, TN) {
        const Count key = first + across * TN + j;
        scores[i][j] = key < seen ? scores[i][j] * scale + bias(share.head(row), query, key) : (Sum)-INFINITE;
        top = fmax(top, scores[i][j]);
      }
      FOR(step, 4) top = fmax(top, __shfl_xor_sync(~0u, top, 1 << step));
      const Sum fade = exp(tops[i] - offset_for(top));
      tops[i] = top, totals[i] *= fade;
      FOR(c, TV) sums[i][c] *= fade;
      FOR(j, TN) {
        const Sum weight = exp(scores[i][j] - offset_for(top));
        totals[i] += weight;
        tiles.weights[across * TN + j][row] = widen(narrow<$weight_type>(weight));
      }
    }
    for (int depth = 0; depth < BN && first + depth < end; depth += STEP) {
      const Count key = first + depth + down;
      __syncthreads();
      FOR(c, TV) {
        const int d = first_column + across + 16 * c;
        tiles.v[down][across + 16 * c] = d < DV && key < end ? (Sum)widen(*v_at(share.first_head, key, d)) : 0;
      }
      __syncthreads();
      _Pragma("unroll 4") for (int s = 0; s < STEP; ++s)
        FOR(i, TM) FOR(c, TV) sums[i][c] += tiles.weights[depth + s][down * TM + i] * tiles.v[s][across + 16 * c];
    }
  }

  FOR(i, TM) {
    const int row = down * TM + i;
    FOR(step, 4) totals[i] += __shfl_xor_sync(~0u, totals[i], 1 << step);
    FOR(c, TV) {
      const int d = first_column + across + 16 * c;
      if (d < DV && share.query(row) < QUERIES)
        finish(share.head(row), share.query(row), d, sums[i][c], tops[i], totals[i]);
    }
  }
}
