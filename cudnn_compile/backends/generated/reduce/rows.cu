// Elementwise work around sums over each row.
$declarations

extern "C" __global__ void __launch_bounds__(PARTS * GROUP, $blocks_per_sm) $entry($parameters) {
  grid_dependency_wait();
  // Launched any sooner, a chain of short kernels piles up on the multiprocessors, and each runs slower.
  if (!$spread) launch_dependents();
  $body
}
