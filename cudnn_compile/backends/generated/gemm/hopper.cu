// A persistent 16-bit matrix product on Hopper's tensor cores, with any elementwise epilogue.
//
// One thread keeps a ring of STAGES tiles of A and B filled through TMA. Each of CONSUMERS warpgroups sums
// SLABS slabs of 64 rows: all of them parts of one tile or, with ALTERNATE, each a tile of its own in turn, so that
// one's epilogue hides behind the other's products. The blocks of a cluster lie along M and share their tile of B.
constexpr int BN = $bn, BK = 64, SLABS = $slabs, CONSUMERS = $consumers, STAGES = $stages, CLUSTER = $cluster;
constexpr bool ALTERNATE = $alternate, A_ALONG_K = $a_along_k, B_ALONG_K = $b_along_k;
// With SHUFFLED, B's rows are copied in the order that leaves each thread with runs of eight neighbouring columns.
constexpr bool SHUFFLED = $shuffled;
// With two SIDES, a tile of B is half from each of two tensors, and the epilogue has both products' sums.
constexpr int SIDES = $sides, WIDE = BN / SIDES;
constexpr int SHARERS = ALTERNATE ? 1 : CONSUMERS, BM = 64 * SLABS * SHARERS;
// A short A is copied only as far as it goes. The rest of its slab is then B's bytes, and feeds sums that nobody reads.
constexpr int A_BYTES = $a_rows * 128, STAGE_BYTES = A_BYTES + BN * 128, A_BOXES = $a_boxes, B_BOXES = $b_boxes;
constexpr Index M = $m, N = $n;
constexpr int DEPTH = $depth, SLICES = $slices, SLICE = (DEPTH + SLICES - 1) / SLICES;
// The tensor cores truncate as they add. After CHAIN steps their sums move into totals, which round.
constexpr int CHAIN = $chain;
// With SPLIT, K is gone over for each of six pairs of gather.cu's planes: three whose products are 2^14 times too large,
// two that are 2^7 times, then the first parts. Only that last pair is large enough to need short chains.
constexpr bool SPLIT = $split, CHAINED = SPLIT || CHAIN < SLICE;
constexpr int PAIR = SPLIT ? DEPTH / 6 : DEPTH;
INLINE int chain_from(int k) { return !SPLIT || k >= 5 * PAIR ? CHAIN : (k < 3 * PAIR ? 3 : 5) * PAIR - k; }
INLINE float scale_at(int k) { return !SPLIT || k >= 5 * PAIR ? 1 : k < 3 * PAIR ? 0x1p-14f : 0x1p-7f; }
// `planes` has a hexadecimal digit for each pair, the first lowest.
INLINE Index layer_at(Index batch, int k, u32 planes) { return SPLIT ? batch + (planes >> k / PAIR * 4 & 3) * $batches : batch; }
constexpr u32 TILES_M = (M + BM * CLUSTER - 1) / (BM * CLUSTER), TILES_N = (N + WIDE - 1) / WIDE;
constexpr u32 TILES = TILES_M * TILES_N * SLICES * $batches, CLUSTERS = $grid / CLUSTER;
constexpr u32 BAND = $band;  // tiles along M that are finished across all N together, so that they stay in L2

INLINE void multiply(float (&sums)[BN / 2], u64 a, u64 b, int accumulate) {
  asm volatile("{.reg .pred keep;\nsetp.ne.b32 keep, $keep, 0;\n"
               "wgmma.mma_async.sync.aligned.m64n${bn}k16.f32.$type.$type {$sum_slots}, $operands, keep, 1, 1, $flips;}"
               : $sum_constraints
               : "l"(a), "l"(b), "r"(accumulate));
}

// Four neighbouring threads hold 32 columns of two rows, each in four runs of 2. Afterwards each has one run of 8.
INLINE void exchange_runs(float* sums) {
  FOR(level, 2) FOR(run, 4) if (!(run >> level & 1)) FOR(i, 4) {
    float &low = sums[4 * run + i], &high = sums[4 * (run + (1 << level)) + i];
    const bool upper = threadIdx.x >> level & 1;
    const float received = __shfl_xor_sync(~0u, upper ? low : high, 1 << level);
    low = upper ? received : low, high = upper ? high : received;
  }
}

struct Tile {
  Index first_m, first_n, batch, slice;
  int first_k, depth;
  INLINE Tile(u32 number, u32 rank) {
    const u32 rest = number / (TILES_M * TILES_N), within = number % (TILES_M * TILES_N);
    const u32 band = within / (BAND * TILES_N), inside = within % (BAND * TILES_N);
    const u32 height = TILES_M % BAND && band == TILES_M / BAND ? TILES_M % BAND : BAND;
    const u32 column = band % 2 ? TILES_N - 1 - inside / height : inside / height;
    first_m = ((Index)(band * BAND + inside % height) * CLUSTER + rank) * BM;
    first_n = (Index)column * WIDE;
    slice = rest % SLICES, batch = rest / SLICES;
    first_k = slice * SLICE;
    depth = DEPTH % SLICE && slice == SLICES - 1 ? DEPTH % SLICE : SLICE;
  }
};

struct Ring {
  u32 stage = 0, parity = 0;
  INLINE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
  INLINE void skip(u32 steps) {
    parity ^= (stage + steps) / STAGES & 1;
    stage = (stage + steps) % STAGES;
  }
};

// These call `visit(offset in the stage, x, y, z, w)` for each box that this block copies at one step along K.
// For B, whether the box is the twin's comes first.
template <class Visit> INLINE void each_a_box(const Tile& tile, int k, Visit visit) {
  const Index batch = layer_at(tile.batch, k, 0x021231);
  const int step = SPLIT ? k % PAIR : k;
  FOR(box, A_BOXES) {
    const int line = tile.first_m + box * (BM / A_BOXES);
    visit(box * (A_BYTES / A_BOXES), $a_corner);
  }
}
template <class Visit> INLINE void each_b_box(const Tile& tile, int k, u32 rank, Visit visit) {
  const Index batch = layer_at(tile.batch, k, 0x012213);
  const int step = SPLIT ? k % PAIR : k;
  FOR(i, B_BOXES / CLUSTER) {
    const int number = rank * (B_BOXES / CLUSTER) + i, box = number % (B_BOXES / SIDES);
    const int line = tile.first_n + (SHUFFLED ? 0 : box * (BN / B_BOXES));
    visit(number >= B_BOXES / SIDES, A_BYTES + number * (BN / B_BOXES) * 128, $b_corner);
  }
}

extern "C" __global__ void $cluster_attribute __launch_bounds__(128 * (CONSUMERS + 1), 1) $entry($parameters) {
  DYNAMIC_SHARED(memory);
  __shared__ u64 barriers[2 * STAGES + 2];
  const u32 stages = (u32)__cvta_generic_to_shared(memory) + 1023 & ~1023u;
  const u32 filled = (u32)__cvta_generic_to_shared(barriers), drained = filled + 8 * STAGES, turns = drained + 8 * STAGES;
  const u32 rank = CLUSTER > 1 ? rank_in_cluster() : 0, cluster = blockIdx.x / CLUSTER;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), group = warp / 4;

  if (threadIdx.x < STAGES) {
    init_barrier(filled + 8 * threadIdx.x, 1);
    init_barrier(drained + 8 * threadIdx.x, 4 * SHARERS * CLUSTER);
    if (threadIdx.x < 2) init_barrier(turns + 8 * threadIdx.x, 4);
    publish_barriers();
  } else if (threadIdx.x == 64) {
    prefetch_map(map0);
    prefetch_map(map1);
    if (SIDES > 1) prefetch_map(map$sides);
  }
  if constexpr (CLUSTER > 1) sync_cluster();
  else __syncthreads();
  launch_dependents();

  if (group == 0) {
    if constexpr (CONSUMERS == 2) give_up_registers<40>();
    if (warp == 0 && is_elected()) {
      // L2 is coherent, so B can start on its way there while the kernel before this one ends.
      const Tile first(cluster, rank);
      _Pragma("unroll 1") for (int step = 0; step < $lead && step < first.depth; ++step)
        each_b_box(first, first.first_k + step, rank,
                   [&](bool twin, int, int x, int y, int z, int w) { prefetch_box(twin ? map$sides : map1, x, y, z, w); });
      grid_dependency_wait();
      Ring ring;
      for (u32 number = cluster; number < TILES; number += CLUSTERS) {
        const Tile tile(number, rank);
        _Pragma("unroll 1") for (int step = 0; step < tile.depth; ++step, ring.advance()) {
          const int k = tile.first_k + step;
          const u32 stage = stages + ring.stage * STAGE_BYTES, barrier = filled + 8 * ring.stage;
          await_phase(drained + 8 * ring.stage, ring.parity ^ 1);
          expect_bytes(barrier, STAGE_BYTES);
          each_a_box(tile, k, [&](int offset, int x, int y, int z, int w) {
            copy_box<1>(stage + offset, map0, barrier, x, y, z, w);
          });
          each_b_box(tile, k, rank, [&](bool twin, int offset, int x, int y, int z, int w) {
            copy_box<CLUSTER>(stage + offset, twin ? map$sides : map1, barrier, x, y, z, w);
          });
        }
      }
      // The other block's consumers signal this one's barriers, so it must outlive their last signal.
      if constexpr (CLUSTER > 1)
        for (int step = 0; step < STAGES; ++step, ring.advance()) await_phase(drained + 8 * ring.stage, ring.parity ^ 1);
    }
  } else {
    if constexpr (CONSUMERS == 2) claim_registers<232>();
    const int consumer = group - 1, lane = threadIdx.x % 32;
    const int first_slab = ALTERNATE ? 0 : consumer * SLABS;
    const auto release = [&](u32 stage) {
      if constexpr (CLUSTER == 1) {
        if (lane == 0) arrive(drained + 8 * stage);
      } else if (lane < CLUSTER) arrive_at(drained + 8 * stage, lane);
    };
    grid_dependency_wait();
    Ring ring;
    u32 turn_parity = consumer == 0;
    float sums[SLABS][BN / 2];
    for (u32 number = cluster, order = 0; number < TILES; number += CLUSTERS, ++order) {
      const Tile tile(number, rank);
      if constexpr (ALTERNATE) {
        if (order % 2 != consumer) {
          ring.skip(tile.depth);
          continue;
        }
      }
      const Index batch = tile.batch, slice = tile.slice;
      const Index first_m = tile.first_m + 64 * first_slab + threadIdx.x % 128 / 32 * 16 + lane / 4;
      if constexpr (ALTERNATE) await_phase(turns + 8 * consumer, turn_parity), turn_parity ^= 1;
      float totals[SLABS][CHAINED ? BN / 2 : 1] = {};
      _Pragma("unroll 1") for (int begin = 0, end; begin < (CHAINED ? tile.depth : 1); begin = CHAINED ? end : 1) {
        end = CHAINED ? min(begin + chain_from(tile.first_k + begin), tile.depth) : tile.depth;
        u32 previous = 0;
        _Pragma("unroll 1") for (int step = begin; step < end; ++step, ring.advance()) {
          const u32 stage = stages + ring.stage * STAGE_BYTES;
          const u64 a = describe_operand(stage + first_slab * 8192), b = describe_operand(stage + A_BYTES);
          await_phase(filled + 8 * ring.stage, ring.parity);
          FOR(s, SLABS) FOR(i, BN / 2) pin(sums[s][i]);
          begin_products();
          FOR(d, BK / 16) FOR(s, SLABS)
            multiply(sums[s], a + s * 512 + d * (A_ALONG_K ? 2 : 128), b + d * (B_ALONG_K ? 2 : 128), (step - begin) | d);
          commit_products();
          if (step == (tile.depth > 6 ? tile.depth - 6 : 0)) {
            $prefetch
          }
          await_products<1>();
          if (step > begin) release(previous);
          previous = ring.stage;
        }
        if (ALTERNATE && lane == 0 && end == tile.depth) arrive(turns + 8 * (consumer ^ 1));
        await_products<0>();
        FOR(s, SLABS) FOR(i, BN / 2) pin(sums[s][i]);
        release(previous);
        if constexpr (CHAINED) FOR(s, SLABS) FOR(i, BN / 2) totals[s][i] += sums[s][i] * scale_at(tile.first_k + begin);
      }
      auto& results = *(float (*)[SLABS][BN / 2])(CHAINED ? &totals[0][0] : &sums[0][0]);
      $epilogue
    }
  }
}
