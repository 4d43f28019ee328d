// A convolution with few channels a group. A thread sums WIDTH channels of one group for COUNT pixels in a line.
// Where the loop over the terms is unrolled, the compiler loads each element that those pixels share only once.
typedef $sum_type Sum;
constexpr int COUNT = $count, WIDTH = $width, THREADS = $threads;

extern "C" __global__ void __launch_bounds__(THREADS) $entry($parameters) {
  const Index thread = (Index)blockIdx.x * THREADS + threadIdx.x;
  launch_dependents();
  grid_dependency_wait();
  if (thread >= $shares) return;
  const Index channel = $channel, batch = channel / $makes;
  const auto image_at = [&](int u, Index k) -> Sum { $image_at };
  const auto weight_at = [&](Index made, Index k) -> Sum { $weight_at };

  Sum sums[COUNT][WIDTH] = {};
  $unroll for (Index k = 0; k < $terms; ++k) {
    Sum weights[WIDTH];
    FOR(e, WIDTH) weights[e] = weight_at(channel % $makes + e, k);
    FOR(u, COUNT) {
      const Sum seen = image_at(u, k);
      FOR(e, WIDTH) sums[u][e] += seen * weights[e];
    }
  }
  $epilogue
}
