typedef $main_loop MainLoop;
$registers
const auto fetch = [&](int step, u8* stage) {
  $fetch
};
const auto deliver = [&](u8* stage) {
  $deliver
};
const auto scales = [&](int step, int slab) {
  $scales
};
MainLoop loop;
loop.run(memory, tile, $first_row, $first_column, fetch, deliver, scales);
launch_dependents();
auto& results = loop.results();
$epilogue
