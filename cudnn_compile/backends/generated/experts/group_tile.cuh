// A batch of this product is a group, whose rows are the terms of the sums. An empty one takes a step of zeros.
Tile tile = $scheduler.at(blockIdx.x);
grid_dependency_wait();
const Rows rows = $groups.group(tile.batch);
tile.steps = max(1u, (rows.count + $terms - 1) / $terms);
