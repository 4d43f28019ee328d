const auto finish = [&](Count head, Count query, int d, Sum sum, Sum top, Sum total) {
  if (query < sequence.queries.owned) finish_row(batch, head, sequence.queries.first + query, d, sum, top, total);
};
// The running softmax of a row starts with the sink, in the first slice.
const auto first_top = [&](int row) -> Sum {
  return HAS_SINK && share.slice == 0 && share.query(row) < sequence.queries.used ? sink(share.head(row)) : -INFINITE;
};
// Takes the block's results from the draft, if that can be trusted. The block has COLUMNS of O.
const auto take_draft = [&](int first_column) {
  const auto has_keys = [&](int row) { return !sequence.keys_seen_by(share.query(row)).is_empty(); };
  const auto draft_at = [&](int row, int column) {
    return $draft_at(share.head(row), share.query(row), first_column + column);
  };
  const auto is_drafted = [&](int row, int column) { return has_keys(row) && first_column + column < DV; };
  const auto draft_stats = [&](int row) -> Sum { return $draft_stats; };
  bool is_wrong = !is_finite_tile<THREADS, BM, COLUMNS>(draft_at, is_drafted);
  each_piece<THREADS, BM, 1, 1>([&](int row, int) {
    is_wrong |= has_keys(row) && !(draft_stats(row) >= LOWEST_TRUSTED_STATS);
  });
  if (in_any_thread(is_wrong)) return false;
  const bool is_in_place = $is_in_place;
  if (is_in_place && has_keys(0) && has_keys(BM - 1)) return true;
  const Sum result_scale = $result_scale;  // the draft has it already, and `finish` applies it
  const auto read = [&](int row, int column) {
    const bool is_copied = !is_in_place && is_drafted(row, column);
    return is_copied ? Pack<Sum, 2>{(Sum)widen(*draft_at(row, column)), draft_stats(row)} : Pack<Sum, 2>{};
  };
  copy_tile<THREADS, BM, COLUMNS, 1>(read, [&](int row, int column, Pack<Sum, 2> value_and_stats) {
    const Count head = share.head(row), query = share.query(row), d = first_column + column;
    if (d < DV && !has_keys(row))
      finish(head, query, d, 0, first_top(row), 1);
    else if (d < DV && !is_in_place)
      finish(head, query, d, value_and_stats[0] / result_scale, value_and_stats[1], 1);
  });
  return true;
};
