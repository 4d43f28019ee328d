// Each writes VECTOR neighbours in a row of a gradient. The first is dQ or dK, and the second dV.
constexpr int VECTOR = $vector;
constexpr bool WRITES_FIRST = $writes_first, WRITES_SECOND = $writes_second;
const Rows& own = OWNS_KEYS ? sequence.keys : sequence.queries;
const auto store_first = [&](Count index, int d, const Sum (&values)[VECTOR]) {
  const Count head = share.first_head, row = own.first + index, vector = (u32)d / VECTOR;
  $store_first
};
const auto store_second = [&](Count index, int d, const Sum (&values)[VECTOR]) {
  const Count head = share.first_head, row = own.first + index, vector = (u32)d / VECTOR;
  $store_second
};
// The operands of the two products: the scores', and that which gives the gradient of the dropped weights.
const auto& own_first_at = ${own_first}_at;
const auto& own_second_at = ${own_second}_at;
const auto& streamed_first_at = ${streamed_first}_at;
const auto& streamed_second_at = ${streamed_second}_at;
// What a row of the block's side meets on the other.
const auto met_by = [&](Count index) {
  return OWNS_KEYS ? sequence.queries_seeing(index) : sequence.keys_seen_by(index);
};

launch_dependents();
grid_dependency_wait();
if constexpr (OWNS_KEYS && PACKED_KEYS)
  read_sequence(span_of_tile<1, BM>(share.tile, KEY_ROWS, key_offset));
else if constexpr (!OWNS_KEYS && PACKED_QUERIES)
  read_sequence(span_of_tile<1, BM>(share.tile, QUERY_ROWS, query_offset));
else
  read_sequence(share.batch);
const Count first_own = share.tile * BM, last_own = first_own + BM - 1;
const Range streamed =
    OWNS_KEYS ? sequence.queries_seeing(first_own, last_own) : sequence.keys_seen_by(first_own, last_own);

// Takes the block's results from the draft, if that can be trusted. The block has COLUMNS of each gradient.
const auto take_draft = [&](int first_column) {
  // cuDNN's dQ is wrong if rows lie before the first sequence.
  if ((PACKED_QUERIES && query_offset(0) > 0) || (PACKED_KEYS && key_offset(0) > 0)) return false;
  const auto has_work = [&](int row) { return !met_by(first_own + row).is_empty(); };
  bool is_wrong = false;
  const auto check = [&](auto draft_at, int width) {
    is_wrong |= !is_finite_tile<THREADS, BM, COLUMNS>(
        [&](int row, int column) { return draft_at(share.first_head, first_own + row, first_column + column); },
        [&](int row, int column) { return has_work(row) && first_column + column < width; });
  };
  if constexpr (WRITES_FIRST) check(${draft_first}_at, D);
  if constexpr (WRITES_SECOND) check(${draft_second}_at, DV);
  if constexpr (HAS_BIAS) {
    const Range queries = OWNS_KEYS ? streamed : Range{first_own, min(last_own + 1, own.used)};
    for (Count head = share.first_head; head < share.first_head + GROUP; ++head)
      for (Count query = queries.begin + threadIdx.x; query < queries.end; query += THREADS)
        is_wrong |= !sequence.keys_seen_by(query).is_empty() && widen(*stats_at(head, query, 0)) < LOWEST_TRUSTED_STATS;
  }
  if (in_any_thread(is_wrong)) return false;
  const bool is_in_place = $is_in_place;
  if (is_in_place && has_work(0) && has_work(BM - 1)) return true;
  const auto copy = [&](auto draft_at, auto store, int width) {
    const auto read = [&](int row, int column) {
      const int d = first_column + column;
      Pack<Sum, VECTOR> values = {};
      if (!is_in_place && d < width && has_work(row))
        FOR(e, VECTOR) values.items[e] = widen(*draft_at(share.first_head, first_own + row, d + e));
      return values;
    };
    copy_tile<THREADS, BM, COLUMNS, VECTOR>(read, [&](int row, int column, const Pack<Sum, VECTOR>& values) {
      const bool is_written = first_column + column < width && first_own + row < own.owned;
      if (is_written && !(is_in_place && has_work(row))) store(first_own + row, first_column + column, values.items);
    });
  };
  if constexpr (WRITES_FIRST) copy(${draft_first}_at, store_first, D);
  if constexpr (WRITES_SECOND) copy(${draft_second}_at, store_second, DV);
  return true;
};
