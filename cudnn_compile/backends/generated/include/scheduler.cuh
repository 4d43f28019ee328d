// The order in which the tiles of a product are computed.

// `m` and `n` count tiles. A tile sums `steps` steps along K: all of them or, with split-K, those of one `slice`.
struct Tile {
  u32 m, n, batch, slice;
  int first_step, steps;
};

// BAND tiles along M are finished across all of N together, so that their operands stay in L2. The blocks of a cluster
// take neighbouring tiles along M, and `tiles_m` counts those as one.
//
// No slice may be empty. The last is the only short one; or, if the STEPS_VARY, no two differ by more than a step.
template <int SLICES, u32 BAND, int CLUSTER, bool STEPS_VARY> struct TileScheduler {
  const u32 tiles_m, tiles_n, batches;
  const int steps;

  INLINE TileScheduler(u32 tiles_m, u32 tiles_n, u32 batches, int steps)
      : tiles_m(tiles_m), tiles_n(tiles_n), batches(batches), steps(steps) {}
  INLINE u32 count() const { return tiles_m * tiles_n * SLICES * batches; }

  INLINE Tile at(u32 number, u32 rank = 0) const {
    const u32 rest = number / (tiles_m * tiles_n), within = number % (tiles_m * tiles_n);
    const u32 band = within / (BAND * tiles_n), inside = within % (BAND * tiles_n);
    const u32 height = tiles_m % BAND && band == tiles_m / BAND ? tiles_m % BAND : BAND;
    Tile tile;
    tile.m = (band * BAND + inside % height) * CLUSTER + rank;
    tile.n = band % 2 ? tiles_n - 1 - inside / height : inside / height;
    tile.slice = rest % SLICES, tile.batch = rest / SLICES;
    if constexpr (STEPS_VARY) {
      const u32 fewest = (u32)steps / SLICES, longer_slices = (u32)steps % SLICES;
      tile.first_step = tile.slice * fewest + min(tile.slice, longer_slices);
      tile.steps = fewest + (tile.slice < longer_slices);
    } else {
      const int most = (steps - 1) / SLICES + 1;
      tile.first_step = tile.slice * most;
      tile.steps = steps % most && tile.slice == SLICES - 1 ? steps % most : most;
    }
    return tile;
  }
};
