// Many products, each too small to occupy a block. A thread sums one element of the result.
typedef $sum_type Sum;
constexpr int THREADS = $threads;

extern "C" __global__ void __launch_bounds__(THREADS) $entry($parameters) {
  const Index M = $m, N = $n, K = $k, BATCHES = $batches;
  const Index thread = (Index)blockIdx.x * THREADS + threadIdx.x;
  const Index batch = thread / (M * N), m = thread / N % M, n = thread % N;
  launch_dependents();
  grid_dependency_wait();
  if (batch >= BATCHES) return;
  const auto a_at = [&](Index line, Index k) -> Sum { return $a_at; };
  const auto b_at = [&](Index line, Index k) -> Sum { return $b_at; };
  Sum sum = 0;
  _Pragma("unroll 8") for (Index k = 0; k < K; ++k) sum += a_at(m, k) * b_at(n, k);
  $epilogue
}
