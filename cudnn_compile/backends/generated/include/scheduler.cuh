// The order in which the tiles of a product are computed.

// `m` and `n` count tiles. A tile sums `steps` steps along K: all of them or, with split-K, those of one `slice`.
struct Tile {
  u32 m, n, batch, slice;
  int first_step, steps;
};

// A band of tiles along M are finished across all of N together, so that their operands stay in L2. The blocks of a cluster
// take neighbouring tiles along M, and TILES_M counts those as one.
template <u32 TILES_M, u32 TILES_N, u32 BATCHES, int STEPS, int SLICES, u32 MOST_BAND, int CLUSTER>
struct TileScheduler {
  static constexpr u32 COUNT = TILES_M * TILES_N * SLICES * BATCHES;
  static constexpr int MOST_STEPS = (STEPS - 1) / SLICES + 1;
  static_assert((SLICES - 1ll) * MOST_STEPS < STEPS, "no slice may be empty");

  static INLINE Tile at(u32 number, u32 rank = 0) {
    constexpr u32 BAND = MOST_BAND < TILES_M ? MOST_BAND : TILES_M;
    const u32 rest = number / (TILES_M * TILES_N), within = number % (TILES_M * TILES_N);
    const u32 band = within / (BAND * TILES_N), inside = within % (BAND * TILES_N);
    const u32 height = TILES_M % BAND && band == TILES_M / BAND ? TILES_M % BAND : BAND;
    Tile tile;
    tile.m = (band * BAND + inside % height) * CLUSTER + rank;
    tile.n = band % 2 ? TILES_N - 1 - inside / height : inside / height;
    tile.slice = rest % SLICES, tile.batch = rest / SLICES;
    tile.first_step = tile.slice * MOST_STEPS;
    tile.steps = STEPS % MOST_STEPS && tile.slice == SLICES - 1 ? STEPS % MOST_STEPS : MOST_STEPS;
    return tile;
  }
};
