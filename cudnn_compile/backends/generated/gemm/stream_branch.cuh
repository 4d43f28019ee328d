const auto fetch = [&](int step, u8* stage) {
  $fetch
};
struct Scales { $scale_members };
const auto load_scales = [&](int step) {
  Scales found;
  $load_scales
  return found;
};
const auto factor = [&](const Scales& scales, int group, int slab, int octet, int i) -> float { return $factor; };
const auto offset = [&](const Scales& scales, int group, int slab, int i) -> float { return $offset; };

// L2 is coherent, so the first terms of B can start on their way there while the kernel before this one ends.
$prefetch
grid_dependency_wait();
MainLoop loop;
loop.run(memory, tile, fetch, load_scales, factor, offset);
launch_dependents();
$epilogue
