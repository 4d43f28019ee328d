// dBias. A block takes one tile of it, and adds up the gradients of the scores along each axis that Bias broadcasts on.
$common
constexpr int BM = 64, BN = 64;
$tiles
static_assert(sizeof(Sum[BM][BN + 1]) <= $room);

// What a block covers of an axis of the scores: `count` from `first` on, or all of it if Bias has size 1 there.
INLINE Range covered(Count bias_size, Count size, Count first, Count count) {
  return bias_size == 1 ? Range{0, size} : Range{first, first + count};
}

extern "C" __global__ void __launch_bounds__(THREADS) $entry($parameters) {
  DYNAMIC_SHARED(memory);
  Tiles& tiles = *(Tiles*)memory;
  $accessors
  const Count BIAS_BATCHES = $bias_batches, BIAS_HEADS = $bias_heads;
  const Count BIAS_ROWS = $bias_rows, BIAS_COLUMNS = $bias_columns;
  const u32 ROW_TILES = (BIAS_ROWS + BM - 1) / BM, COLUMN_TILES = (BIAS_COLUMNS + BN - 1) / BN;
  const Count first_column = blockIdx.x % COLUMN_TILES * BN, first_row = blockIdx.x / COLUMN_TILES % ROW_TILES * BM;
  const Count matrix = blockIdx.x / COLUMN_TILES / ROW_TILES;
  const Count bias_head = matrix % BIAS_HEADS, bias_batch = matrix / BIAS_HEADS;
  const Range batches = covered(BIAS_BATCHES, BATCHES, bias_batch, 1), heads = covered(BIAS_HEADS, HEADS, bias_head, 1);
  const Range queries = covered(BIAS_ROWS, QUERIES, first_row, BM);
  const Range keys = covered(BIAS_COLUMNS, KEYS, first_column, BN);
  launch_dependents();
  grid_dependency_wait();
  read_scalars();

  Sum sums[ELEMENTS] = {};
  const auto add_tile = [&](Count head, Count first_query, Count first_key) {
    const auto multiply = [&](auto call, auto query_at, auto key_at) {
      call([&](int row, int d) { return query_at(head, first_query + row, d); }, sequence.queries.used - first_query,
           [&](int row, int d) { return key_at(head, first_key + row, d); }, sequence.keys.used - first_key);
    };
    Sum products[ELEMENTS], d_dropped[ELEMENTS];
    multiply([&](auto... operands) { tiles.multiply<D>(products, operands...); }, q_at, k_at);
    multiply([&](auto... operands) { tiles.multiply<DV>(d_dropped, operands...); }, do_at, v_at);
    FOR(i, ELEMENTS) {
      const Count query = first_query + Tiles::row_of(i), key = first_key + Tiles::column_of(i);
      if (sequence.keys_seen_by(query).has(key))
        sums[i] += differentiate(head, query, key, products[i], d_dropped[i], widen(*stats_at(head, query, 0)),
                                 *delta_at(head, query, 0), dropout_mask(head, query, key)).d_score;
    }
  };
  for (Count number = batches.begin; number < batches.end; ++number) {
    read_sequence(number);
    for (Count query = queries.begin; query < queries.end; query += BM) {
      const Range seen = sequence.keys_seen_by(query, query + BM - 1);
      for (Count key = keys.begin; key < min(keys.end, seen.end); key += BN)
        for (Count head = heads.begin; head < heads.end && key + BN > seen.begin; ++head) add_tile(head, query, key);
    }
  }

  auto& totals = *(Sum(*)[BM][BN + 1])memory;
  __syncthreads();
  FOR(i, ELEMENTS) totals[Tiles::row_of(i)][Tiles::column_of(i)] = sums[i];
  __syncthreads();
  for (int i = threadIdx.x; i < BM * BN; i += THREADS) {
    const Count row = first_row + i / BN, column = first_column + i % BN;
    if (row >= BIAS_ROWS || column >= BIAS_COLUMNS) continue;
    Sum total = 0;
    for (int down = 0; down < (BIAS_ROWS == 1 ? BM : 1); ++down)
      for (int across = 0; across < (BIAS_COLUMNS == 1 ? BN : 1); ++across)
        total += totals[i / BN + down][i % BN + across];
    *($target) = narrow<$bias_type>(total);
  }
}
