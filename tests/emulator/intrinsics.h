// backends/generated/include/intrinsics.cuh in plain C++, after the PTX manual's account of each instruction.
using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

#define INLINE inline
#define UNROLL
#define DYNAMIC_SHARED(name) u8* const name = emulator_dynamic_shared

inline void grid_dependency_wait() {}
inline void launch_dependents() {}
inline void prefetch(const void*) {}

inline float from_half(u16 bits) { return emulator_from_half(bits); }
inline u32 to_halves(float low, float high) { return emulator_to_half(low) | (u32)emulator_to_half(high) << 16; }
inline u32 to_bfloat(float value) {
  const u32 bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
inline u32 to_bfloats(float low, float high) { return to_bfloat(low) | to_bfloat(high) << 16; }

inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0.f, x) : x; }
inline float quick_exp2(float x) { return flushed(exp2f(x)); }
inline float quick_sin(float x) { return sinf(x); }
inline float quick_cos(float x) { return cosf(x); }
inline float quick_reciprocal(float x) { return flushed(1 / flushed(x)); }

inline u32 halves_from_e4m3(u16) { __builtin_trap(); }  // the emulated GPU lacks it

inline void cp_async_start(void* to, const void* from, u32 bytes) { emulator_start_copy(to, from, bytes); }
inline void cp_async(void* to, const void* from, bool real) { cp_async_start(to, from, real ? 16 : 0); }
inline void cp_async_commit() {}
template <int PENDING> void cp_async_wait() { emulator_finish_copies(); }

inline const Offer* exchange_rows(const void* row) {
  struct alignas(16) Row { u16 items[8]; };
  const Row mine = *(const Row*)row;
  return emulator_exchange(~0u, &mine, sizeof mine);
}
// Lane l receives columns 2 * (l % 4) and the next of row l / 4.
inline void ldmatrix(u32 (&to)[4], const void* row) {
  const Offer* rows = exchange_rows(row);
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) to[i] = ((const u32*)(rows + 8 * i + lane / 4))[lane % 4];
}
// Lane l receives column l / 4 of rows 2 * (l % 4) and the next.
inline void ldmatrix_trans(u32 (&to)[4], const void* row) {
  const Offer* rows = exchange_rows(row);
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) {
    const Offer* pair = rows + 8 * i + lane % 4 * 2;
    to[i] = ((const u16*)pair)[lane / 4] | (u32)((const u16*)(pair + 1))[lane / 4] << 16;
  }
}

// The value of each of a type's bit patterns.
template <class Bits, class Widen> const float* values_of(Widen widen) {
  static float values[1 << 8 * sizeof(Bits)];
  static bool is_filled;
  for (u32 bits = 0; !is_filled && bits < sizeof values / sizeof *values; ++bits) values[bits] = widen((Bits)bits);
  is_filled = true;
  return values;
}

inline void mma(float (&sum)[4], const u32 (&a)[4], const u32 (&b)[2], const float* values) {
  const u32 mine[] = {a[0], a[1], a[2], a[3], b[0], b[1]};
  emulator_mma(sum, emulator_exchange(~0u, mine, sizeof mine), values);
}
inline void mma_f16(float (&sum)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  mma(sum, a, b, values_of<u16>([](u16 bits) { return from_half(bits); }));
}
inline void mma_bf16(float (&sum)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  mma(sum, a, b, values_of<u16>([](u16 bits) { return __uint_as_float((u32)bits << 16); }));
}
INLINE void multiply_wide(u32 a, u32 b, u32& high, u32& low) { high = (u64)a * b >> 32, low = a * b; }
INLINE void load_words_once(u32 (&to)[4], const void* from) { memcpy(to, from, 16); }
INLINE void prefetch_run(const void*, u32) {}

inline void compute_now(u64) {}
