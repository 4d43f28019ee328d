// The inline PTX with which blocks of one launch wait for each other, and teams of a block's warps for themselves.

INLINE u32 fetch_and_increment(u32* counter) { return atomicAdd(counter, 1u); }

// After a barrier, this publishes the writes of all the threads that met there.
INLINE void increment_with_release(u32* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

// It drops the multiprocessor's stale lines of L1, so a barrier after it lets a whole team read what was published.
INLINE u32 load_with_acquire(const u32* counter) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// A thread calls this as it starts to wait, and after each poll that fails. A wait of many seconds means that something
// overwrote the counters, as two calls that share a workspace would. An error is better than a GPU that hangs.
INLINE void keep_waiting(u32 polls) {
  if (polls == 1u << 26) __trap();
}

// Barrier 0 is that of __syncthreads.
INLINE void named_barrier(u32 number, u32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// The compiler knows that a kernel's parameters point to global memory. Of an address from a table it must be told.
// With __cvta_global_to_generic in place of this, NVRTC 12.9 never finishes.
INLINE void* global_pointer(u64 address) {
  void* const pointer = (void*)address;
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}
