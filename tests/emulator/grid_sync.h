// backends/generated/include/grid_sync.cuh in plain C++. Other blocks may run before a claim and during a wait.
inline u32 fetch_and_increment(u32* counter) {
  emulator_yield_block(0);
  return (*counter)++;
}
inline void increment_with_release(u32* counter) { ++*counter; }
inline u32 load_with_acquire(const u32* counter) { return *counter; }
inline void keep_waiting(u32 polls) { emulator_yield_block(polls); }
inline void named_barrier(u32 number, u32 threads) { emulator_sync_named(number, threads); }
inline void* global_pointer(u64 address) { return (void*)address; }
