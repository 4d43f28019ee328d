// A tiled matrix product on the CUDA cores, for any types and strides. Convolutions run on it too, through `a_at` and
// `b_at`. A block sums one slice of K for one tile; a thread holds TM by TN sums.
#include "scheduler.cuh"

typedef $sum_type Sum;
constexpr int TM = $tm, TN = $tn, BM = 16 * TM, BN = 16 * TN, BK = $bk, THREADS = $threads;

// A thread's rows and columns come in runs of up to four, so that shared memory is read without bank conflicts.
template <int T> INLINE int place(int thread, int i) {
  constexpr int RUN = T < 4 ? T : 4;
  return i / RUN * (16 * RUN) + thread * RUN + i % RUN;
}

// One operand's way from global to shared memory. ALONG_K has neighbouring threads read along K.
template <int SIZE, bool ALONG_K> struct Panel {
  static constexpr int COUNT = SIZE * BK / THREADS;
  Sum held[COUNT];
  INLINE int depth(int i) const { return ALONG_K ? threadIdx.x % BK : threadIdx.x / SIZE + i * (THREADS / SIZE); }
  INLINE int line(int i) const { return ALONG_K ? threadIdx.x / BK + i * (THREADS / BK) : threadIdx.x % SIZE; }
  template <class At> INLINE void fetch(At at, Index first, Index limit, Index k) {
    const Index K = $k;
    FOR(i, COUNT) {
      const Index wanted = first + line(i);
      held[i] = K % BK == 0 || k + depth(i) < K ? at(wanted < limit ? wanted : 0, k + depth(i)) : (Sum)0;
    }
  }
  INLINE void put(Sum (&tile)[BK][SIZE + 4]) const { FOR(i, COUNT) tile[depth(i)][line(i)] = held[i]; }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2) $entry($parameters) {
  __shared__ __align__(16) Sum a_tile[2][BK][BM + 4];
  __shared__ __align__(16) Sum b_tile[2][BK][BN + 4];
  const Index M = $m, N = $n;
  $tile
  const Index first_m = (Index)tile.m * BM, first_n = (Index)tile.n * BN, batch = tile.batch;
  const int down = threadIdx.x / 16, across = threadIdx.x % 16;
  const auto a_at = [&](Index line, Index k) -> Sum { return $a_at; };
  const auto b_at = [&](Index line, Index k) -> Sum { return $b_at; };
  grid_dependency_wait();

  Sum sums[TM][TN] = {};
  Panel<BM, $a_along_k> a;
  Panel<BN, $b_along_k> b;
  const Index begin = (Index)tile.first_step * BK, end = begin + (Index)tile.steps * BK;
  a.fetch(a_at, first_m, M, begin), b.fetch(b_at, first_n, N, begin);
  int side = 0;
  _Pragma("unroll 1") for (Index k = begin; k < end; k += BK, side ^= 1) {
    a.put(a_tile[side]);
    b.put(b_tile[side]);
    __syncthreads();
    if (k + BK < end) a.fetch(a_at, first_m, M, k + BK), b.fetch(b_at, first_n, N, k + BK);
    $unroll_depth for (int d = 0; d < BK; ++d) {
      Sum left[TM], right[TN];
      FOR(i, TM) left[i] = a_tile[side][d][place<TM>(down, i)];
      FOR(j, TN) right[j] = b_tile[side][d][place<TN>(across, j)];
      FOR(i, TM) FOR(j, TN) sums[i][j] += left[i] * right[j];
    }
  }
  launch_dependents();

  // The copy lets the loop below stay rolled, and so quick to compile, while `sums` stays in registers.
  Sum results[TM * TN];
  FOR(i, TM * TN) results[i] = sums[i / TN][i % TN];
  _Pragma("unroll 1") for (int run = 0; run < TM * TN; run += $width) {
    const Index m = first_m + place<TM>(down, run / TN), n = first_n + place<TN>(across, run % TN);
    if (m >= M || n >= N) continue;
    $epilogue
  }
}
