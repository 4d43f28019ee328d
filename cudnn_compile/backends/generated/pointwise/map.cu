// Elementwise work: each thread handles U vectors of V elements.
constexpr int THREADS = $threads;

extern "C" __global__ void __launch_bounds__(THREADS) $entry($parameters) {
  launch_dependents();
  grid_dependency_wait();
  $body
}
