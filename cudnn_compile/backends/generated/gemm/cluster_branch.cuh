$fetch
multiply();
float totals[$sides][$count][$width];
if (!is_producer) FOR(side, $sides) FOR(u, $count) add_slices(totals[side][u], start + 4 * ($place + side * $columns));
if constexpr (SLICES > 1) cluster_arrive();
if (!is_producer) {
  $store
}
