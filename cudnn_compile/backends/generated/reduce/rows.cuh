// Sums over rows. PARTS threads share a row, and a block holds GROUP rows at a time.
// With ACROSS, neighbouring threads take neighbouring rows, as suits rows that interleave in memory.
constexpr int PARTS = $parts, GROUP = $group;
constexpr bool ACROSS = $across;
#define ROWS ((Index)$rows)  // it may vary

enum Combiner { SUM, PRODUCT, LEAST, GREATEST };

template <Combiner C, class R> INLINE R neutral() {
  if constexpr (C == SUM || C == PRODUCT) return C == PRODUCT;
  else if constexpr (is_real<R>) return C == LEAST ? INFINITE : -INFINITE;
  else if constexpr (same<R, int>) return C == LEAST ? 0x7fffffff : -0x7fffffff - 1;
  else return C == LEAST ? I64_MAX : I64_MIN;
}
template <Combiner C, class R> INLINE void combine(R& into, R term) {
  if constexpr (C == LEAST) into = minimum(into, term);
  else if constexpr (C == GREATEST) into = maximum(into, term);
  else if constexpr (is_real<R>) into = C == SUM ? into + term : into * term;
  else if constexpr (C == SUM) into = (u64)into + term;  // it wraps, so any order gives a total that fits
  else {
    into = times(into, term);
    if (into == -I64_MAX) into = I64_MIN;  // a product that has saturated stays so, whatever the order of its factors
  }
}

constexpr int ROW_STEP = ACROSS ? GROUP : 1;  // between the threads of a row
constexpr int IN_WARP = ROW_STEP >= 32 ? 1 : PARTS < 32 / ROW_STEP ? PARTS : 32 / ROW_STEP, ROW_WARPS = PARTS / IN_WARP;  // of a row
INLINE u32 own_part() { return ACROSS ? threadIdx.x / GROUP : threadIdx.x % PARTS; }
INLINE u32 own_member() { return ACROSS ? threadIdx.x % GROUP : threadIdx.x / PARTS; }

template <Combiner C, class R> INLINE R warp_sum(R sum) {
  UNROLL for (int apart = IN_WARP / 2; apart; apart /= 2) combine<C>(sum, __shfl_xor_sync(~0u, sum, apart * ROW_STEP));
  return sum;
}

template <Combiner C, class R> INLINE R row_sum(R sum) {
  sum = warp_sum<C>(sum);
  if constexpr (ROW_WARPS > 1) {
    __shared__ R sums[ROW_WARPS][GROUP];
    const int part = own_part(), member = own_member();
    if ($reuses_sums) __syncthreads();
    if (part % IN_WARP == 0) sums[part / IN_WARP][member] = sum;
    __syncthreads();
    sum = sums[0][member];
    FOR(w, ROW_WARPS - 1) combine<C>(sum, sums[w + 1][member]);
  }
  return sum;
}
