// Copies both operands of a product into dense 16-bit matrices. A thread writes eight neighbours.
typedef $type T;
constexpr int THREADS = $threads, PLANES = $planes;

// With four planes, a FLOAT is first + second / 2^7 + third / 2^14, each part a BFLOAT16. Those scales keep the later
// parts exact down to 2^-124, and the sum of their products below the first parts' product.
// Plane 0 has the first part. Plane 1 has it too, but 0 for an infinity or a NaN, which must meet nothing but the other
// operand's first part: the later ones may be 0, or of the other sign.
INLINE void split(float x, float& whole, float& first, float& second, float& third) {
  const bool finite = fabsf(x) < INFINITE;
  const float nearest = widen(narrow<bf16>(x)), cut = __uint_as_float(__float_as_uint(x) & 0xffff0000u);
  // A tiny value's first part must not be 0, which an infinity would turn into NaN.
  first = !finite ? 0 : fabsf(nearest) == INFINITE ? cut : nearest == 0 && x != 0 ? copysignf(0x1p-133f, x) : nearest;
  whole = finite ? first : x;
  const float rest = finite ? (x - first) * 128 : 0;
  second = widen(narrow<bf16>(rest));
  third = (rest - second) * 128;
}

// The matrix has `batches` by `outer` rows of `inner` elements.
template <class Read> INLINE void gather(T* to, Index batches, Index outer, Index inner, Index thread, Read read) {
  const Index runs = (inner + 7) / 8, plane_runs = batches * outer * runs;
  if (thread >= plane_runs) return;
  float planes[4][8];
  read(thread / runs / outer, thread / runs % outer, thread % runs, planes[0]);
  if constexpr (PLANES > 1) FOR(e, 8) split(planes[0][e], planes[0][e], planes[1][e], planes[2][e], planes[3][e]);
  FOR(plane, PLANES) store(to + (plane * plane_runs + thread) * 8, planes[plane]);
}

extern "C" __global__ void __launch_bounds__(THREADS) $entry($parameters) {
  launch_dependents();
  grid_dependency_wait();
  const Index thread = (Index)blockIdx.x * THREADS + threadIdx.x;
  if (blockIdx.x < $a_blocks) $a
  else $b
}
