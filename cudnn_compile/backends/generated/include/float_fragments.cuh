// FLOAT products on the TF32 tensor cores. Each operand is its nearest TF32 value plus a rest, and the three largest
// products of those parts are summed. A term is then right to 21 bits.
#include "tf32.cuh"

template <int COUNT> struct FloatFragment {
  u32 near[COUNT], rest[COUNT];
  INLINE void set(int i, float value) {
    near[i] = __float_as_uint(value) + 0x1000 & 0xffffe000u;
    rest[i] = __float_as_uint(value - __uint_as_float(near[i]));
  }
};

// Tensor cores truncate as they add, so this is for short sums. The small products are kept apart, where they lose less.
struct FloatSums {
  float large[4] = {}, small[4] = {};
  INLINE void add(const FloatFragment<4>& a, float b0, float b1) {
    FloatFragment<2> b;
    b.set(0, b0), b.set(1, b1);
    mma_tf32(small, a.rest, b.near), mma_tf32(large, a.near, b.near), mma_tf32(small, a.near, b.rest);
  }
  // The rest of an infinity is NaN.
  INLINE float operator[](int i) const { return fabsf(large[i]) < INFINITE ? large[i] + small[i] : large[i]; }
};
