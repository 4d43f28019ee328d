// The inline PTX of Hopper's clusters, mbarriers, TMA and WGMMA. Shared memory is addressed by u32.
struct alignas(64) TensorMap { u64 opaque[16]; };

INLINE u32 rank_in_cluster() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}
// True in one lane of the warp. The compiler then knows that the lane is alone, and issues its copies directly.
INLINE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred one;\nelect.sync _|one, 0xffffffff;\nselp.u32 %0, 1, 0, one;}" : "=r"(elected));
  return elected;
}
INLINE void cluster_sync() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }
// Its two halves, for work in between.
INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
// What lies at this address in the shared memory of another block of the cluster.
template <int COUNT> INLINE void load_from_block(float (&to)[COUNT], u32 address, u32 rank) {
  u32 remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  if constexpr (COUNT == 4)
    asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(to[0]), "=f"(to[1]), "=f"(to[2]), "=f"(to[3]) : "r"(remote) : "memory");
  else FOR(e, COUNT) asm volatile("ld.shared::cluster.f32 %0, [%1];" : "=f"(to[e]) : "r"(remote + 4 * e) : "memory");
}

INLINE void mbarrier_init(u32 barrier, u32 count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}
INLINE void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
INLINE void mbarrier_expect_tx(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
INLINE void mbarrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
INLINE void mbarrier_arrive_remote(u32 barrier, u32 rank) {
  asm volatile("{.reg .b32 remote;\nmapa.shared::cluster.u32 remote, %0, %1;\n"
               "mbarrier.arrive.shared::cluster.b64 _, [remote];}" ::"r"(barrier), "r"(rank) : "memory");
}
// Returns once the barrier's phase of this parity is over.
INLINE void mbarrier_wait(u32 barrier, u32 parity) {
  asm volatile("{.reg .pred over;\nAGAIN: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
               "@!over bra AGAIN;}" ::"r"(barrier), "r"(parity) : "memory");
}

INLINE void tma_prefetch_descriptor(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}
INLINE void tma_prefetch(const TensorMap& map, int x, int y, int z, int w) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(x), "r"(y),
               "r"(z), "r"(w) : "memory");
}
// Copies a box to the same place in each of the first BLOCKS blocks of the cluster, or to this block alone.
template <int BLOCKS> INLINE void tma_load(u32 to, const TensorMap& map, u32 barrier, int x, int y, int z, int w) {
  if constexpr (BLOCKS == 1)
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to), "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z),
                 "r"(w) : "memory");
  else
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(to), "l"(&map), "r"(barrier), "r"(x), "r"(y),
                 "r"(z), "r"(w), "h"((u16)((1 << BLOCKS) - 1)) : "memory");
}

template <int COUNT> INLINE void setmaxnreg_dec() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> INLINE void setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// A thread calls this between its own writes of shared memory and the barrier after which WGMMA reads them.
INLINE void fence_for_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// Keeps the compiler from moving a use of the register across the asynchronous WGMMAs.
INLINE void fence_register(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
INLINE void fence_register(u32& fragment) { asm volatile("" : "+r"(fragment)::"memory"); }
