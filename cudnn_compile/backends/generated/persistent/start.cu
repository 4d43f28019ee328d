// Clears the counters of the persistent kernel that follows: a workspace may hold anything.
#include "intrinsics.cuh"
$control

extern "C" __global__ void __launch_bounds__($threads) $entry(Control* control) {
  launch_dependents();
  grid_dependency_wait();
  if (threadIdx.x == 0) control->lead = $lead, control->claimed.count = 0;
  for (u32 phase = threadIdx.x; phase < $phases; phase += $threads) control->finished[phase].count = 0;
}
