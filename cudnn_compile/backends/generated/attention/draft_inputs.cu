// What cuDNN's attention is given in place of the node's own lengths, offsets and page tables; and ALiBi's slopes.
// Thread i writes element i of each.
$common

extern "C" __global__ void __launch_bounds__($threads) $entry($parameters) {
  $accessors
  const Index i = (Index)blockIdx.x * $threads + threadIdx.x;
  launch_dependents();
  grid_dependency_wait();
  // cuDNN is built for the largest batch. The sequences that this call lacks are empty, and start at the last one's end.
  if (i <= $most_batches) read_sequence(min(i, (Index)BATCHES - 1));
  if (i >= BATCHES) sequence.queries.used = sequence.keys.used = 0;
  if constexpr (PACKED_QUERIES || PACKED_KEYS) {
    // Offsets that decrease have no defined result, and might lead cuDNN out of a tensor. It is then given no rows.
    bool decreases = false;
    for (Count number = threadIdx.x; number < BATCHES; number += $threads)
      decreases |= (PACKED_QUERIES && query_offset(number + 1) < query_offset(number)) ||
                   (PACKED_KEYS && key_offset(number + 1) < key_offset(number));
    if (in_any_thread(decreases)) sequence.queries = sequence.keys = {0, 0, 0};
  }
  // Without offsets a sequence always owns a row, so cuDNN is never given an empty one.
  const Count query_length = max(sequence.queries.used, (Count)!$has_ragged_queries);
  const Count key_length = max(sequence.keys.used, (Count)!$has_ragged_keys);
  const auto first_row = [&](const Rows& rows) { return rows.first + (i >= BATCHES ? rows.owned : 0); };
  $stores
}
