// Storage types. `widen` gives the type that registers hold; `narrow<T>` converts to storage.
#include "intrinsics.cuh"

#define FOR(i, count) UNROLL for (int i = 0; i < (count); ++i)
#define INFINITE __int_as_float(0x7f800000)
#define NOT_A_NUMBER __int_as_float(0x7fffffff)

struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct e4m3 { u8 bits; };
struct e5m2 { u8 bits; };
struct boolean { u8 bits; };

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool is_real = same<T, float> || same<T, double>;

INLINE double widen(double v) { return v; }
INLINE float widen(float v) { return v; }
INLINE float widen(f16 v) { return from_half(v.bits); }
INLINE float widen(bf16 v) { return __uint_as_float((u32)v.bits << 16); }
INLINE float widen(e5m2 v) { return from_half((u16)(v.bits << 8)); }
INLINE float widen(e4m3 v) {
  return (v.bits & 0x7f) == 0x7f ? NOT_A_NUMBER : 256 * from_half((u16)((v.bits & 0x80) << 8 | (v.bits & 0x7f) << 7));
}
INLINE int widen(i8 v) { return v; }
INLINE int widen(u8 v) { return v; }
INLINE int widen(int v) { return v; }
INLINE i64 widen(i64 v) { return v; }
INLINE int widen(boolean v) { return v.bits != 0; }

// Rounds to nearest even and saturates. M is the number of fraction bits.
template <int M, int BIAS, int LARGEST> INLINE u8 to_fp8(float v) {
  const float size = fminf(fabsf(v), (float)LARGEST);
  const u32 bits = __float_as_uint(size);
  const u32 normal = ((bits + (1u << (22 - M)) - 1 + (bits >> (23 - M) & 1)) >> (23 - M)) - ((127 - BIAS) << M);
  const u32 subnormal = __float_as_uint(size * (1 << (BIAS - 1 + M)) + 8388608.f) & 0xff;
  return v != v ? 0x7f : (size * (1 << (BIAS - 1)) < 1 ? subnormal : normal) | (__float_as_uint(v) >> 24 & 0x80);
}

// Rounds to nearest even and saturates; NaN gives 0.
template <class T, i64 LOW, i64 HIGH, class R> INLINE T to_integer(R v) {
  if constexpr (is_real<R>) return v != v ? 0 : v <= (R)LOW ? (T)LOW : v >= (R)HIGH ? (T)HIGH : (T)rint(v);
  else return (T)(v < LOW ? LOW : v > HIGH ? HIGH : v);
}

template <class T, class R> INLINE T narrow(R v) {
  constexpr i64 MOST = 0x7fffffffffffffffll;
  if constexpr (same<T, f16>) return {(u16)to_halves((float)v, 0)};
  else if constexpr (same<T, bf16>) return {(u16)to_bfloats((float)v, 0)};
  else if constexpr (same<T, e4m3>) return {to_fp8<3, 7, 448>((float)v)};
  else if constexpr (same<T, e5m2>) return {to_fp8<2, 15, 57344>((float)v)};
  else if constexpr (same<T, boolean>) return {(u8)(v != 0)};
  else if constexpr (same<T, i8>) return to_integer<T, -128, 127>(v);
  else if constexpr (same<T, u8>) return to_integer<T, 0, 255>(v);
  else if constexpr (same<T, int>) return to_integer<T, -2147483648ll, 2147483647>(v);
  else if constexpr (same<T, i64>) return to_integer<T, -MOST - 1, MOST>(v);
  else return (T)v;
}

// V neighbours in memory, moved as whole words. It needs the alignment of its size, or of 16 bytes if that is less.
template <class T, int V, bool WORDS = (sizeof(T) < 4 && sizeof(T) * V >= 4)>
struct alignas(sizeof(T) * V < 16 ? sizeof(T) * V : 16) Pack {
  T items[V];
  INLINE auto operator[](int e) const { return widen(items[e]); }
  template <class R> INLINE void set(const R (&values)[V]) { FOR(e, V) items[e] = narrow<T>(values[e]); }
};
template <class T, int V> struct alignas(sizeof(T) * V < 16 ? sizeof(T) * V : 16) Pack<T, V, true> {
  static constexpr int EACH = 4 / sizeof(T), BITS = 8 * sizeof(T);
  u32 words[V / EACH];
  INLINE auto operator[](int e) const {
    const u32 word = words[e / EACH], bits = word >> (e % EACH * BITS);
    if constexpr (same<T, bf16>) return __uint_as_float(e % 2 ? word & 0xffff0000u : word << 16);
    else if constexpr (same<T, f16>) return from_half((u16)bits);
    else if constexpr (same<T, i8>) return widen((i8)bits);
    else return widen(T{(u8)bits});
  }
  template <class R> INLINE void set(const R (&values)[V]) {
    FOR(w, V / EACH) {
      if constexpr (same<T, f16>) words[w] = to_halves((float)values[2 * w], (float)values[2 * w + 1]);
      else if constexpr (same<T, bf16>) words[w] = to_bfloats((float)values[2 * w], (float)values[2 * w + 1]);
      else {
        words[w] = 0;
        FOR(e, 4) {
          const T item = narrow<T>(values[4 * w + e]);
          if constexpr (same<T, i8> || same<T, u8>) words[w] |= (u32)(u8)item << (8 * e);
          else words[w] |= (u32)item.bits << (8 * e);
        }
      }
    }
  }
};

template <int V, class T> INLINE Pack<T, V> load(const T* from) { return *(const Pack<T, V>*)from; }
// The element or 0. With the address worked out either way, this is a predicated load, and several overlap.
template <class T> INLINE T load_if(bool inside, const T* from) { return inside ? *from : T{}; }
template <int V, class T> INLINE Pack<T, V> load_once(const T* from) {
  u32 words[4];
  load_words_once(words, from);
  Pack<T, V> pack;
  memcpy(&pack, words, 16);
  return pack;
}
template <class T, class R, int V> INLINE void store(T* to, const R (&values)[V]) {
  Pack<T, V> pack;
  pack.set(values);
  *(Pack<T, V>*)to = pack;
}
