// Elementwise work. Each thread handles a few vectors of neighbouring elements.
extern "C" __global__ void __launch_bounds__($launch_bounds) $entry($parameters) {
  launch_dependents();
  grid_dependency_wait();
  $body
}
