// A product too small to fill the GPU with whole tiles, in one short launch on Hopper's tensor cores.
//
// The SLICES blocks of a cluster each sum a slice of K for the same tile, and leave their sums in shared memory. Each
// then adds up a share of the tile from all of them, always in the same order, and runs the epilogue on it.
// A block takes at most half a multiprocessor, so that the next kernel's can start beside it and ask for their weights.
#include "wgmma_loops.cuh"

constexpr int CONSUMERS = $consumers, SUMMING_THREADS = 128 * CONSUMERS, SLABS = 1, STAGES = $stages, SLICES = $slices;
constexpr int BN = $bn, PITCH = BN + 8;  // of the sums, in floats
$declarations
typedef TmaPipeline<STAGES, $stage_bytes, 1> Pipeline;
typedef $main_loop MainLoop;

// The total over the slices of WIDTH neighbouring sums.
template <int WIDTH> INLINE void add_slices(float (&totals)[WIDTH], u32 address) {
  FOR(slice, SLICES) {
    float part[WIDTH];
    if constexpr (SLICES > 1) load_from_block(part, address, slice);
    else FOR(e, WIDTH) part[e] = load<WIDTH>((const float*)__cvta_shared_to_generic(address))[e];
    FOR(e, WIDTH) totals[e] = slice ? totals[e] + part[e] : part[e];
  }
}

extern "C" __global__ void $cluster_attribute __launch_bounds__($threads, 2) $entry($parameters) {
  DYNAMIC_SHARED(memory);
  const u32 start = (u32)__cvta_generic_to_shared(memory) + 1023 & ~1023u;  // of the stages, and later of the sums
  Pipeline pipeline{start, start + $barriers_offset};
  const u32 TILES = $tiles;  // of a batch
  const u32 own_tile = blockIdx.x / SLICES, own_slice = blockIdx.x % SLICES;
  const Tile tile = $scheduler.at((own_tile / TILES * SLICES + own_slice) * TILES + own_tile % TILES);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const bool is_producer = warp == 4 * CONSUMERS;

  // As in hopper.cu.
  const auto each_box_of_a = [&](int step, auto visit) {
    $boxes_of_a
  };
  const auto each_box_of_b = [&](int step, auto visit) {
    $boxes_of_b
  };

  if (threadIdx.x < STAGES) {
    pipeline.initialize(threadIdx.x, 4 * CONSUMERS);
    fence_mbarrier_init();
  } else if (threadIdx.x == 64) {
    $prefetch_descriptors
  }
  __syncthreads();
  if (warp == 0 && elect_one()) {
    // L2 is coherent, so the weights can start on their way there. The tiles along M share the work.
    const auto to_l2 = [&](const TensorMap& map, int, int x, int y, int z, int w) { tma_prefetch(map, x, y, z, w); };
    _Pragma("unroll 1") for (int step = tile.m; step < $prefetched_steps && step < tile.steps; step += $tiles_m)
      each_box_of_b(tile.first_step + step, to_l2);
  }
  grid_dependency_wait();
  launch_dependents();
  if (is_producer && elect_one()) {
    if ($a_divides) each_box_of_a(tile.first_step, ComputeCorner{});
    _Pragma("unroll 1") for (int step = 0; step < tile.steps; ++step, pipeline.advance()) {
      const u32 stage = pipeline.address(), barrier = pipeline.producer_acquire();
      const auto to_stage = [&](const TensorMap& map, int offset, int x, int y, int z, int w) {
        tma_load<1>(stage + offset, map, barrier, x, y, z, w);
      };
      each_box_of_a(tile.first_step + step, to_stage);
      each_box_of_b(tile.first_step + step, to_stage);
    }
  }

  // Every thread of the cluster calls this. Afterwards all the blocks' sums can be read.
  const auto multiply = [&] {
    MainLoop loop;
    if (!is_producer) loop.run(pipeline, tile, warp / 4, loop_hooks([] {}, [] {}, [](int, int) {}));
    __syncthreads();  // no warp reads a stage any more
    if (!is_producer) FOR(half, 2) FOR(octet, BN / 8) {
      const float* const own = loop.results()[0] + 4 * octet + 2 * half;
      const float pair[2] = {own[0], own[1]};
      store((float*)__cvta_shared_to_generic(start) + (16 * warp + 8 * half + lane / 4) * PITCH + 8 * octet + lane % 4 * 2, pair);
    }
    if constexpr (SLICES > 1) cluster_sync();
    else __syncthreads();
  };
  const u32 thread = threadIdx.x % SUMMING_THREADS;
  $branches
  if constexpr (SLICES > 1) cluster_wait();  // a block's shared memory must outlast the others' reads
}
