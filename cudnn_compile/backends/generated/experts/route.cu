// A stable counting sort of the tokens' choices by expert. A block finds the rows of one expert, and each of its warps
// those in one stretch of the choices.
constexpr u32 WARPS = $threads / 32, TOP_K = $top_k;
constexpr u32 AT_ONCE = $at_once;  // the loads that a thread has in flight

INLINE u32 warp_sum(u32 part) {
  UNROLL for (int apart = 16; apart; apart /= 2) part += __shfl_xor_sync(~0u, part, apart);
  return part;
}

extern "C" __global__ void __launch_bounds__($threads) $entry($parameters) {
  __shared__ u32 of_earlier_experts[WARPS], of_this_expert[WARPS];
  const u32 CHOICES = $choices, STRETCH = (CHOICES + 32 * WARPS * AT_ONCE - 1) / (32 * WARPS * AT_ONCE) * (32 * AT_ONCE);
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, expert = blockIdx.x;
  // Calls `visit(number, expert)` for each choice of the stretch, 32 neighbours at a time. Past the last, none is chosen.
  const auto each_choice = [&](auto visit) {
    _Pragma("unroll 1") for (u32 first = warp * STRETCH; first < min((warp + 1) * STRETCH, CHOICES); first += 32 * AT_ONCE) {
      u32 chosen[AT_ONCE];
      FOR(i, AT_ONCE) {
        const u32 number = min(first + 32 * i + lane, CHOICES - 1);
        chosen[i] = $chosen;
      }
      FOR(i, AT_ONCE) visit(first + 32 * i + lane, first + 32 * i + lane < CHOICES ? chosen[i] : ~0u);
    }
  };
  launch_dependents();
  grid_dependency_wait();

  u32 earlier = 0, own = 0;
  each_choice([&](u32, u32 chosen) { earlier += chosen < expert, own += chosen == expert; });
  earlier = warp_sum(earlier), own = warp_sum(own);
  if (lane == 0) of_earlier_experts[warp] = earlier, of_this_expert[warp] = own;
  __syncthreads();
  const u32 first_row = warp_sum(lane < WARPS ? of_earlier_experts[lane] : 0);
  u32 next_row = first_row + warp_sum(lane < warp ? of_this_expert[lane] : 0);
  if (threadIdx.x == 0) { $store_offset }

  if (own) each_choice([&](u32 number, u32 chosen) {
    const u32 taken = __ballot_sync(~0u, chosen == expert), row = next_row + __popc(taken & ((1u << lane) - 1));
    if (chosen == expert) { $store_row }
    next_row += __popc(taken);
  });
}
