// Teams of warps, each of which stands in for a block of another kernel. persistent/kernel.cu uses them.

// Dynamic shared memory has the block's ticket, and then each team's part.
constexpr u32 TICKET_BYTES = 128;
INLINE u8* memory_of_block() {
  DYNAMIC_SHARED(memory);
  return memory;
}
INLINE u32& claimed_ticket() { return *(u32*)memory_of_block(); }

struct Coordinate { u32 x; };
struct Dependency { const u32* counter; u32 awaited; };

// A kernel has TILES blocks of SIZE threads and SHARED_BYTES. A ticket is COUNT of them.
template <u32 TILES, u32 SIZE, u32 SHARED_BYTES, u32 COUNT> struct Teams {
  static constexpr u32 BLOCKS = TILES, THREADS = SIZE, TEAMS = COUNT;
  u32 tile;
  Dependency dependency;
  bool has_waited = false;

  INLINE Teams(u32 ticket, Dependency dependency) : tile(ticket * TEAMS + number()), dependency(dependency) {}
  INLINE bool has_tile() const { return threadIdx.x < TEAMS * THREADS && tile < TILES; }

  static INLINE u32 number() { return TEAMS > 1 ? threadIdx.x / THREADS : 0; }
  static INLINE u32 thread() { return threadIdx.x % THREADS; }
  static INLINE u8* shared_memory() { return memory_of_block() + TICKET_BYTES + number() * SHARED_BYTES; }
  static INLINE void sync() { named_barrier(1 + number(), THREADS); }

  // What a kernel does before this, such as prefetching its weights, overlaps the phases before it.
  INLINE void wait() {
    if (has_waited) return;
    has_waited = true;
    if (thread() == 0) {
      u32 polls = 0;
      do keep_waiting(polls++);
      while (dependency.awaited && load_with_acquire((const u32*)global_pointer((u64)dependency.counter)) < dependency.awaited);
    }
    sync();
  }
};

// An argument is an address, or the bits of a host scalar.
template <class T> INLINE T from_word(u64 word) {
  T value;
  memcpy(&value, &word, sizeof value);
  return value;
}

// Each ticket reads about SHARE bytes of a weight, in order. This asks L2 for the first BYTES of those.
template <u64 SHARE, u32 BYTES, u64 WHOLE> INLINE void prefetch_share(u64 weight, u32 ticket) {
  constexpr u32 RUN_BYTES = 8192;
  const u64 begin = min(ticket * SHARE, WHOLE);
  const u32 bytes = min(WHOLE - begin, (u64)BYTES);
  _Pragma("unroll 1") for (u32 done = 0; done < bytes; done += RUN_BYTES)
    prefetch_run(global_pointer(weight + begin + done), min(bytes - done, (u32)RUN_BYTES));
}
