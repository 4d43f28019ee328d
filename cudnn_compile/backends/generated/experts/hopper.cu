// A grouped product on Hopper's tensor cores: persistent and warp-specialized, as gemm/hopper.cu is.
//
// A tile has rows of one group. Every warp works out for itself which, so the tiles need no table in memory.
// TMA loads the expert's weights. It loads the rows too, unless they are GATHERED: then the whole first warpgroup copies
// them with cp.async, into the layout that TMA would give them.
#include "wgmma_loops.cuh"
#include "copy_barrier.cuh"

constexpr int SLABS = 1, CONSUMERS = $consumers, STAGES = $stages, TILE_ROWS = 64 * CONSUMERS, STAGE_BYTES = $stage_bytes;
constexpr bool GATHERED = $gathered;
constexpr int LOADERS = GATHERED ? 128 : 32, TMA_BYTES = STAGE_BYTES - (GATHERED ? 128 * TILE_ROWS : 0);
constexpr u32 CLUSTER = 1, rank = 0;
$declarations
typedef TmaPipeline<STAGES, STAGE_BYTES, CLUSTER> Pipeline;
typedef $main_loop MainLoop;

extern "C" __global__ void __launch_bounds__(128 * (CONSUMERS + 1), 1) $entry($parameters) {
  DYNAMIC_SHARED(memory);
  __shared__ u64 barriers[Pipeline::BARRIERS];
  Pipeline pipeline{(u32)__cvta_generic_to_shared(memory) + 1023 & ~1023u, (u32)__cvta_generic_to_shared(barriers)};
  const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);
  const u32 lane = threadIdx.x % 32, warp_in_group = threadIdx.x % 128 / 32;
  if (threadIdx.x < STAGES) {
    mbarrier_init(pipeline.full(threadIdx.x), GATHERED ? 1 + LOADERS : 1);
    mbarrier_init(pipeline.empty(threadIdx.x), 4 * CONSUMERS);
    fence_mbarrier_init();
  } else if (threadIdx.x == 64) {
    $prefetch_descriptors
  }
  __syncthreads();
  launch_dependents();
  grid_dependency_wait();
  const auto scheduler = $scheduler;
  $routes

  if (warpgroup == 0) {
    if constexpr (CONSUMERS == 2) setmaxnreg_dec<56>();
    if (threadIdx.x >= LOADERS) return;
    const bool issues_tma = __shfl_sync(~0u, warp_in_group, 0) == 0;
    for (u32 number = blockIdx.x; number < scheduler.count(); number += $grid) {
      const Tile tile = scheduler.at(number);
      const Rows rows = groups.tile(tile.batch);
      if (rows.count == 0) break;
      // Eight threads copy a row's 128 bytes. Rows past the group's end feed sums that nobody reads.
      const u32 first_row = threadIdx.x / 8, chunk = threadIdx.x % 8;
      u32 sources[TILE_ROWS / 16];
      if constexpr (GATHERED) FOR(i, TILE_ROWS / 16) sources[i] = source_of(rows.first + min(first_row + 16 * i, rows.count - 1));
      _Pragma("unroll 1") for (int step = 0; step < tile.steps; ++step, pipeline.advance()) {
        const u32 stage = pipeline.address(), full = pipeline.full(pipeline.stage);
        mbarrier_wait(pipeline.empty(pipeline.stage), pipeline.parity ^ 1);
        __syncwarp();
        if (issues_tma && elect_one()) {
          const auto visit = [&](const TensorMap& map, int offset, int x, int y, int z, int w) {
            tma_load<1>(stage + offset, map, full, x, y, z, w);
          };
          mbarrier_expect_tx(full, TMA_BYTES);
          $boxes_of_b
          $boxes_of_a
        }
        if constexpr (GATHERED) {
          const SharedTile<128> a{(u8*)__cvta_shared_to_generic(stage)};
          FOR(i, TILE_ROWS / 16) if (first_row + 16 * i < rows.count)
            cp_async(a.at(first_row, 16 * chunk) + 16 * 128 * i, $gathered_chunk, $chunk_exists);
          mbarrier_arrive_after_copies(full);
        }
      }
    }
    cp_async_commit();
    cp_async_wait<0>();
  } else {
    if constexpr (CONSUMERS == 2) setmaxnreg_inc<224>();
    const int first_slab = warpgroup - 1;
    MainLoop loop;
    for (u32 number = blockIdx.x; number < scheduler.count(); number += $grid) {
      const Tile tile = scheduler.at(number);
      const Rows rows = groups.tile(tile.batch);
      if (rows.count == 0) break;
      if (rows.count <= 64 * first_slab) {  // the other warpgroup has all the rows, and so the tensor cores to itself
        _Pragma("unroll 1") for (int step = 0; step < tile.steps; ++step, pipeline.advance()) {
          pipeline.consumer_wait();
          __syncwarp();
          pipeline.consumer_release(pipeline.stage);
        }
        continue;
      }
      // A thread has two rows, 8 apart.
      u32 sources[2], targets[2];
      FOR(half, 2) {
        const u32 m = 64 * first_slab + 16 * warp_in_group + 8 * half + lane / 4, row = rows.first + min(m, rows.count - 1);
        sources[half] = source_of(row), targets[half] = m < rows.count ? target_of(row) : $rows;
      }
      const auto source_row = [&](u32 m) { return m & 8 ? sources[1] : sources[0]; };
      const auto target_row = [&](u32 m) { return m & 8 ? targets[1] : targets[0]; };
      const auto prefetch_for_epilogue = [&] {
        $prefetch
      };
      const auto scales = [&](int step, int slab) {
        $scales
      };
      loop.run(pipeline, tile, first_slab, loop_hooks(prefetch_for_epilogue, [] {}, scales));
      auto& results = loop.results();
      $epilogue
    }
  }
}
