// Reading and writing at computed positions.
#include "types.cuh"

// V neighbours from memory, or else V zeros or copies of `fill`. With the address worked out either way, the load is
// predicated, and several overlap.
template <int V, class T> INLINE Pack<T, V> load_or(bool inside, const T* from) {
  Pack<T, V> pack = {};
  if (inside) pack = load<V>(from);
  return pack;
}
template <int V, class T> INLINE Pack<T, V> load_or(bool inside, const T* from, float fill) {
  float fills[V];
  FOR(e, V) fills[e] = fill;
  Pack<T, V> pack;
  pack.set(fills);
  if (inside) pack = load<V>(from);
  return pack;
}

// The position that an index names in an axis of `count` elements, or `count` if it names none.
template <class Slot> INLINE Slot slot_of(i64 index, i64 count) {
  const u64 from_start = index < 0 ? index + count : index;
  return from_start < (u64)count ? from_start : count;
}

template <class R> INLINE R clamp_to(R value, R last) { return value < 0 ? 0 : value > last ? last : value; }

// The larger of the two, or NaN if either is.
template <class R> INLINE R larger(R a, R b) { return a > b || a != a ? a : b; }
#ifdef __CUDACC__
INLINE float larger(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

// The first maximum of a window so far, or its first NaN.
template <class R> struct Maximum {
  R value;
  int position;
  INLINE void offer(R other, int other_position) {
    if (!(other <= value) && value == value) value = other, position = other_position;
  }
};
