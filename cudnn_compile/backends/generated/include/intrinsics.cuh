// The inline PTX that every supported GPU runs.
typedef unsigned char u8;
typedef signed char i8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define DYNAMIC_SHARED(name) extern __shared__ __align__(16) u8 name[]

// Programmatic dependent launch: a kernel may start while the one before it still runs, once that has called
// `launch_dependents`. Nothing may touch global memory before `grid_dependency_wait`.
INLINE void grid_dependency_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
INLINE void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
INLINE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
// Asks L2 for `bytes` from a 16-byte boundary on; before Hopper, for their start alone.
INLINE void prefetch_run(const void* address, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#else
  prefetch(address);
#endif
}
// Loads 16 bytes that are needed just once, so as to leave L1 to what is not.
INLINE void load_words_once(u32 (&to)[4], const void* from) {
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "l"(from));
}

INLINE float from_half(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
INLINE u32 to_halves(float low, float high) {
  u32 bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}
INLINE u32 to_bfloats(float low, float high) {
  u32 bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}
// One instruction, which the compiler does not find for a 64-bit product and its halves.
INLINE void multiply_wide(u32 a, u32 b, u32& high, u32& low) {
  asm("{.reg .u64 both;\nmul.wide.u32 both, %2, %3;\nmov.b64 {%1, %0}, both;}" : "=r"(high), "=r"(low) : "r"(a), "r"(b));
}
INLINE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE float quick_sin(float x) { return __sinf(x); }
INLINE float quick_cos(float x) { return __cosf(x); }
INLINE float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Two FP8 values as two HALF ones, from compute capability 8.9 on.
INLINE u32 halves_from_e4m3(u16 pair) {
  u32 bits;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(bits) : "h"(pair));
  return bits;
}

// Writes 16 bytes of shared memory: the first `bytes` from global memory, and zeros for the rest. Copies are committed
// in groups; `cp_async_wait` returns when all but the last PENDING groups have arrived.
INLINE void cp_async_start(void* to, const void* from, u32 bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"((u32)__cvta_generic_to_shared(to)),
               "l"(from), "r"(bytes)
               : "memory");
}
INLINE void cp_async(void* to, const void* from, bool real) { cp_async_start(to, from, real ? 16 : 0); }
INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> INLINE void cp_async_wait() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Four 8x8 matrices of 16-bit elements, as they are or transposed. Lane 8i + r gives the address of row r of matrix i.
INLINE void ldmatrix(u32 (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"((u32)__cvta_generic_to_shared(row))
               : "memory");
}
INLINE void ldmatrix_trans(u32 (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"((u32)__cvta_generic_to_shared(row))
               : "memory");
}

// sum += a (16x16) times b (16x8), across a warp.
#define MMA(type)                                                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "     \
      "{%8, %9}, {%0, %1, %2, %3};"                                                                          \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                                               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
INLINE void mma_f16(float (&sum)[4], const u32 (&a)[4], const u32 (&b)[2]) { MMA("f16"); }
INLINE void mma_bf16(float (&sum)[4], const u32 (&a)[4], const u32 (&b)[2]) { MMA("bf16"); }

// Has the value computed here, before a loop, which then reuses whatever part of it is the same at every step.
INLINE void compute_now(u64 value) { asm volatile("" ::"l"(value)); }
