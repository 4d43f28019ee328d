const Count batch = share.batch;
const auto q_at = [&](Count head, Count query, int d) { return $q_at; };
const auto k_at = [&](Count head, Count key, int d) { return $k_at; };
const auto v_at = [&](Count head, Count key, int d) { return $v_at; };
const auto bias = [&](Count head, Count query, Count key) -> Sum { return $bias; };
const auto read_scale = [&]() -> Sum { return $scale; };
const auto read_lengths = [&] { share.limit($query_length, $key_length); };
