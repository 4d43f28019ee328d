// What CUDA C++ has built in. It includes no headers, which keeps compiling quick.
#define __CUDA_ARCH__ 800
#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static

#define REAL_FUNCTION(name)                                                     \
  template <class... A> float name##f(A... a) { return __builtin_##name##f(a...); } \
  template <class... A> auto name(A... a) {                                     \
    if constexpr (sizeof((a + ...)) == 4) return __builtin_##name##f(a...);     \
    else return __builtin_##name(a...);                                         \
  }
REAL_FUNCTION(atan2) REAL_FUNCTION(ceil) REAL_FUNCTION(copysign) REAL_FUNCTION(cos) REAL_FUNCTION(erf)
REAL_FUNCTION(erfc) REAL_FUNCTION(exp) REAL_FUNCTION(exp2) REAL_FUNCTION(expm1) REAL_FUNCTION(fabs)
REAL_FUNCTION(floor) REAL_FUNCTION(fma) REAL_FUNCTION(fmax) REAL_FUNCTION(fmin) REAL_FUNCTION(fmod)
REAL_FUNCTION(log) REAL_FUNCTION(log1p) REAL_FUNCTION(log2) REAL_FUNCTION(pow) REAL_FUNCTION(rint)
REAL_FUNCTION(sin) REAL_FUNCTION(sqrt) REAL_FUNCTION(tan) REAL_FUNCTION(tanh) REAL_FUNCTION(trunc)
template <class R> R rsqrt(R x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return rsqrt(x); }
template <class R> R sinpi(R x) { return __builtin_sinl(x * 3.14159265358979323846264L); }
template <class R> R cospi(R x) { return __builtin_cosl(x * 3.14159265358979323846264L); }
template <class A, class B> auto min(A a, B b) { return b < a || a != a ? b : a; }
template <class A, class B> auto max(A a, B b) { return b > a || a != a ? b : a; }
template <class T> bool isnan(T x) { return x != x; }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }

inline void* memcpy(void* to, const void* from, unsigned long size) { return __builtin_memcpy(to, from, size); }
template <class To, class From> To same_bits(const From& from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}
inline float __int_as_float(int bits) { return same_bits<float>(bits); }
inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
inline int __float_as_int(float value) { return same_bits<int>(value); }
inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
inline double __longlong_as_double(long long bits) { return same_bits<double>(bits); }
inline long long __double_as_longlong(double value) { return same_bits<long long>(value); }

template <class R> R opaque(R value) {
  volatile R held = value;
  return held;
}
inline float __fadd_rn(float a, float b) { return opaque(a) + b; }
inline double __dadd_rn(double a, double b) { return opaque(a) + b; }
inline long long __mul64hi(long long a, long long b) { return (__int128)a * b >> 64; }

inline void __syncthreads() { emulator_sync_block(); }
inline void __syncwarp(unsigned mask = ~0u) { emulator_exchange(mask, &mask, 0); }
inline void __threadfence() {}
template <class T> T __shfl_sync(unsigned mask, T value, int lane) {
  return same_bits<T>(emulator_exchange(mask, &value, sizeof value)[lane & 31]);
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int apart) {
  return __shfl_sync(mask, value, threadIdx.x ^ apart);
}

// Threads never run at once, so plain code is atomic.
template <class T, class V> T atomicExch(T* at, V value) {
  const T old = *at;
  *at = value;
  return old;
}
template <class T, class V> T atomicAdd(T* at, V value) { return atomicExch(at, *at + (T)value); }
template <class T, class V> T atomicMax(T* at, V value) { return atomicExch(at, max(*at, (T)value)); }
template <class T, class V> T atomicMin(T* at, V value) { return atomicExch(at, min(*at, (T)value)); }

// A kernel is exported as NAME_run, which unpacks the driver's array of arguments, and NAME_size, which gives the size
// of each argument and then 0. NAME_cluster gives the blocks of a cluster.
static void** kernel_arguments;
template <class... A> void call_kernel(void (*kernel)(A...), void** arguments) {
  kernel_arguments = arguments;
  struct InOrder { InOrder(void (*kernel)(A...), A... values) { kernel(values...); } };
  InOrder{kernel, same_bits<A>(*(char(*)[sizeof(A)])*arguments++)...};
}
template <class... A> int argument_size(void (*)(A...), int position) {
  const int sizes[] = {sizeof(A)..., 0};
  return sizes[position];
}
#define EXPORT extern "C" __attribute__((visibility("default")))
#define EXPORT_KERNEL(name, blocks)                                        \
  EXPORT int name##_cluster() { return blocks; }                           \
  EXPORT void name##_run(void** arguments) { call_kernel(name, arguments); } \
  EXPORT int name##_size(int position) { return argument_size(name, position); }

inline unsigned __vminu2(unsigned a, unsigned b) { return min(a >> 16, b >> 16) << 16 | min(a & 0xffff, b & 0xffff); }
inline unsigned __vmaxu2(unsigned a, unsigned b) { return max(a >> 16, b >> 16) << 16 | max(a & 0xffff, b & 0xffff); }
inline unsigned __byte_perm(unsigned a, unsigned b, unsigned picks) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (((unsigned long long)b << 32 | a) >> 8 * (picks >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline unsigned __ballot_sync(unsigned mask, bool vote) {
  const Offer* votes = emulator_exchange(mask, &vote, sizeof vote);
  unsigned result = 0;
  for (int lane = 0; lane < 32; ++lane) result |= (mask >> lane & 1 && same_bits<bool>(votes[lane])) << lane;
  return result;
}
