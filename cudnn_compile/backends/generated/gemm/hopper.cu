// A persistent, warp-specialized matrix product on Hopper's tensor cores.
//
// One thread keeps the pipeline filled by TMA. Each of CONSUMERS warpgroups runs the main loop and the epilogue for
// SLABS slabs of 64 rows: all of them parts of one tile or, in PING_PONG, each a tile of its own in turn, so that one's
// epilogue hides behind the other's WGMMAs. The blocks of a cluster lie along M and share their tile of B.
#include "wgmma_loops.cuh"

constexpr int SLABS = $slabs, CONSUMERS = $consumers, STAGES = $stages, CLUSTER = $cluster;
constexpr bool PING_PONG = $ping_pong;
$declarations
typedef TmaPipeline<STAGES, $stage_bytes, CLUSTER> Pipeline;
typedef $main_loop MainLoop;

extern "C" __global__ void $cluster_attribute __launch_bounds__(128 * (CONSUMERS + 1), 1) $entry($parameters) {
  DYNAMIC_SHARED(memory);
  __shared__ u64 barriers[Pipeline::BARRIERS + 2];
  Pipeline pipeline{(u32)__cvta_generic_to_shared(memory) + 1023 & ~1023u, (u32)__cvta_generic_to_shared(barriers)};
  const u32 turns = pipeline.barriers + 8 * Pipeline::BARRIERS;  // an mbarrier for each consumer, in PING_PONG
  const u32 rank = CLUSTER > 1 ? rank_in_cluster() : 0, first_tile = blockIdx.x / CLUSTER;
  const u32 CLUSTERS = $grid / CLUSTER;
  const auto scheduler = $scheduler;
  if ($may_idle && first_tile >= scheduler.count()) return;  // the grid suits the largest sizes
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), warpgroup = warp / 4;

  // The loaders call `visit(map, offset in the stage, x, y, z, w)` for each box that this block loads at a step.
  const auto each_box_of_a = [&](const Tile& tile, int step, auto visit) {
    $boxes_of_a
  };
  const auto each_box_of_b = [&](const Tile& tile, int step, auto visit) {
    $boxes_of_b
  };

  if (threadIdx.x < STAGES) {
    pipeline.initialize(threadIdx.x, PING_PONG ? 4 : 4 * CONSUMERS);
    if (threadIdx.x < 2) mbarrier_init(turns + 8 * threadIdx.x, 4);
    fence_mbarrier_init();
  } else if (threadIdx.x == 64) {
    $prefetch_descriptors
  }
  if constexpr (CLUSTER > 1) cluster_sync();
  else __syncthreads();
  launch_dependents();

  if (warpgroup == 0) {
    if constexpr (CONSUMERS == 2) setmaxnreg_dec<40>();
    if (warp == 0 && elect_one()) {
      // L2 is coherent, so the weights can start on their way there while the kernel before this one ends.
      const Tile first = scheduler.at(first_tile, rank);
      const auto to_l2 = [&](const TensorMap& map, int, int x, int y, int z, int w) { tma_prefetch(map, x, y, z, w); };
      _Pragma("unroll 1") for (int step = 0; step < $prefetched_steps && step < first.steps; ++step)
        each_box_of_$weights(first, first.first_step + step, to_l2);
      grid_dependency_wait();
      for (u32 number = first_tile; number < scheduler.count(); number += CLUSTERS) {
        const Tile tile = $tile;
        if ($a_divides) each_box_of_a(tile, tile.first_step, ComputeCorner{});
        _Pragma("unroll 1") for (int step = 0; step < tile.steps; ++step, pipeline.advance()) {
          const u32 stage = pipeline.address(), barrier = pipeline.producer_acquire();
          each_box_of_a(tile, tile.first_step + step, [&](const TensorMap& map, int offset, int x, int y, int z, int w) {
            tma_load<1>(stage + offset, map, barrier, x, y, z, w);
          });
          each_box_of_b(tile, tile.first_step + step, [&](const TensorMap& map, int offset, int x, int y, int z, int w) {
            tma_load<CLUSTER>(stage + offset, map, barrier, x, y, z, w);
          });
        }
      }
      pipeline.producer_tail();
    }
  } else {
    if constexpr (CONSUMERS == 2) setmaxnreg_inc<232>();
    const int consumer = warpgroup - 1, first_slab = PING_PONG ? 0 : consumer * SLABS;
    const u32 lane = threadIdx.x % 32, warp_in_group = threadIdx.x % 128 / 32;
    grid_dependency_wait();
    MainLoop loop;
    u32 turn_parity = consumer == 0;
    for (u32 number = first_tile, order = 0; number < scheduler.count(); number += CLUSTERS, ++order) {
      const Tile tile = $tile;
      if constexpr (PING_PONG) {
        if (order % 2 != consumer) {
          pipeline.skip(tile.steps);
          continue;
        }
        mbarrier_wait(turns + 8 * consumer, turn_parity);
        turn_parity ^= 1;
      }
      const auto prefetch_for_epilogue = [&] {
        $prefetch
      };
      const auto pass_turn = [&] {
        if (PING_PONG && lane == 0) mbarrier_arrive(turns + 8 * (consumer ^ 1));
      };
      const auto scales = [&](int step, int slab) {
        $scales
      };
      loop.run(pipeline, tile, first_slab, loop_hooks(prefetch_for_epilogue, pass_turn, scales));
      auto& results = loop.results();
      $epilogue
    }
  }
}
