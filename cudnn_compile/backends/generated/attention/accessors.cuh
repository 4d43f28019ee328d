// The kernel's view of its tensors. `head` is always one of Q's, and `query` and `key` count within the sequence.
Sequence sequence;
Scalars scalars;
const Count& batch = sequence.batch;
$row_accessors
const auto query_offset = [&](Count number) { return $query_offset; };
const auto key_offset = [&](Count number) { return $key_offset; };
const auto sink = [&](Count head) -> Sum { return $sink; };
const auto given_mask = [&](Count head, Count query, Count key) -> Sum { return $dropout_mask; };

const auto read_scalars = [&] {
  scalars = {$scale, $dropout_scale, $value_scale, $weight_scale, (u64)$seed, (u64)$offset};
};
const auto read_sequence = [&](Count span) {
  const bool is_sequence = !(PACKED_QUERIES || PACKED_KEYS) || (span >= 0 && span < BATCHES);
  sequence.batch = is_sequence ? span : 0;
  sequence.queries =
      rows_of<PACKED_QUERIES, $has_query_offsets>(span, is_sequence, QUERIES, QUERY_ROWS, query_offset, $query_length);
  sequence.keys = rows_of<PACKED_KEYS, $has_key_offsets>(span, is_sequence, KEYS, KEY_ROWS, key_offset, $key_length);
};

// These are only for a query and a key that it sees.
const auto score_of = [&](Sum product, Count head, Count query, Count key) {
  Score score = {product * scalars.scale, scalars.scale};
  if constexpr (CAPPED) {
    const Sum squashed = tanh(score.value * $inverse_softcap);
    score = {$softcap * squashed, score.derivative * (1 - squashed * squashed)};
  }
  if constexpr (HAS_BIAS) score.value += (Sum)$bias;
  if constexpr (ALIBI) score.value -= alibi_slope(head) * fabs((Sum)(key - query - sequence.shift()));
  return score;
};
const auto dropout_mask = [&](Count head, Count query, Count key) -> Sum {
  return DRAWS ? (Sum)scalars.kept<1>(score_position(batch, head, query, key)) : given_mask(head, query, key);
};
