// One kernel, with its own headers and settings. Launches that differ only in their tensors share it.
namespace $name {
typedef Teams<$tiles, $threads, $shared_bytes, $teams> Team;
$code
$undefine_macros

// Inlined, the kernels would keep what they compute from the thread's number in registers all the time.
__device__ __noinline__ void run_ticket(u32 first_argument, u32 ticket, Dependency dependency) {
  Team team(ticket, dependency);
  const u64* const words = arguments + first_argument;
  if (team.has_tile()) run_tile(team, $arguments);
}

INLINE void prefetch_weights(u32 first_argument, u32 ticket) {
  const u64* const words = arguments + first_argument;
  $prefetches
}
}
