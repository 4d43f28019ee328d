// A batch of this product is one tile of one group's rows. There are batches for as many tiles as there can be.
const Tile tile = $scheduler.at(blockIdx.x);
grid_dependency_wait();
$routes
const Rows rows = groups.tile(tile.batch);
if (rows.count == 0) return;
__shared__ u32 sources[$tile_rows], targets[$tile_rows];
for (u32 m = threadIdx.x; m < $tile_rows; m += blockDim.x) {
  const u32 row = rows.first + min(m, rows.count - 1);
  sources[m] = source_of(row), targets[m] = m < rows.count ? target_of(row) : $rows;
}
__syncthreads();
const auto source_row = [&](u32 m) { return sources[m]; };
const auto target_row = [&](u32 m) { return targets[m]; };
