// A convolution with few channels a group. A thread sums WIDTH channels of one group for COUNT pixels in a line.
// Where the loop over the terms is unrolled, the compiler loads each element that those pixels share only once.
typedef $sum_type Sum;
constexpr int COUNT = $count, WIDTH = $width, THREADS = $threads;

extern "C" __global__ void __launch_bounds__(THREADS) $entry($parameters) {
  const Index thread = (Index)blockIdx.x * THREADS + threadIdx.x;
  launch_dependents();
  grid_dependency_wait();
  if (thread >= $shares) return;

  Sum sums[COUNT][WIDTH] = {};
  $unroll for (Index k = 0; k < $terms; ++k) {
    Sum weights[WIDTH];
    FOR(e, WIDTH) weights[e] = $weight_at;
    FOR(u, COUNT) {
      const Sum seen = $image_at;
      FOR(e, WIDTH) sums[u][e] += seen * weights[e];
    }
  }
  $epilogue
}
