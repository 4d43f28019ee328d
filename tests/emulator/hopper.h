// backends/generated/include/hopper.cuh in plain C++, but for multicast and other blocks' mbarriers.
// TMA and WGMMA finish at once.
struct TensorMap {  // as fake_driver.py encodes it
  const u8* start;
  u64 byte_strides[4];
  u32 dim[4], box[4], steps[4], element_bytes, unused[9];
};

// Dynamic shared memory starts just past a 1024-byte boundary. Static shared memory holds only mbarriers.
constexpr u32 DYNAMIC_START = 16, STATIC_START = 1 << 24;
static u8* static_shared;
inline u32 __cvta_generic_to_shared(void* address) {
  if (address == emulator_dynamic_shared) return DYNAMIC_START;
  static_shared = (u8*)address;
  return STATIC_START;
}
inline u8* __cvta_shared_to_generic(u32 address) {
  return address < STATIC_START ? emulator_dynamic_shared + (address - DYNAMIC_START) : static_shared + (address - STATIC_START);
}
inline u8* swizzled(u32 address, u32 row_bytes) {
  return __cvta_shared_to_generic(address ^ (address >> 7) % (row_bytes / 16) * 16);
}

inline u32 rank_in_cluster() { __builtin_trap(); }
inline void cluster_sync() { emulator_sync_cluster(); }
inline void cluster_arrive() {}
inline void cluster_wait() { emulator_sync_cluster(); }
template <int COUNT> void load_from_block(float (&to)[COUNT], u32 address, u32 rank) {
  if (address % sizeof to) __builtin_trap();
  memcpy(to, emulator_shared_of_block(rank) + (address - DYNAMIC_START), sizeof to);
}
inline void mbarrier_arrive_remote(u32, u32) { __builtin_trap(); }
inline bool elect_one() { return threadIdx.x % 32 == 0; }

struct Mbarrier { u8 count, pending, parity; int bytes; };
inline void update(u32 address, int arrivals, int bytes) {
  Mbarrier& barrier = *(Mbarrier*)__cvta_shared_to_generic(address);
  barrier.pending -= arrivals, barrier.bytes += bytes;
  if (!barrier.pending && !barrier.bytes) barrier.pending = barrier.count, barrier.parity ^= 1;
}
inline void mbarrier_init(u32 barrier, u32 count) { *(Mbarrier*)__cvta_shared_to_generic(barrier) = {(u8)count, (u8)count}; }
inline void fence_mbarrier_init() {}
inline void mbarrier_expect_tx(u32 barrier, u32 bytes) { update(barrier, 1, bytes); }
inline void mbarrier_arrive(u32 barrier) { update(barrier, 1, 0); }
inline void mbarrier_wait(u32 barrier, u32 parity) {
  for (int tries = 0; ((Mbarrier*)__cvta_shared_to_generic(barrier))->parity == parity; ++tries) emulator_poll(tries);
}

inline void tma_prefetch_descriptor(const TensorMap&) {}
inline void tma_prefetch(const TensorMap&, int, int, int, int) {}
template <int BLOCKS> void tma_load(u32 to, const TensorMap& map, u32 barrier, int x, int y, int z, int w) {
  const u32 size = map.element_bytes, row_bytes = map.box[0] * size, first = to;
  if (to % (8 * row_bytes) || x * size % 16) __builtin_trap();
  for (u32 l = 0; l < map.box[3]; l += map.steps[3])
    for (u32 k = 0; k < map.box[2]; k += map.steps[2])
      for (u32 j = 0; j < map.box[1]; j += map.steps[1]) {
        const u32 at[] = {0, y + j, z + k, w + l};
        const u8* row = map.start;
        bool inside = true;
        for (int axis = 1; axis < 4; ++axis) row += at[axis] * map.byte_strides[axis], inside &= at[axis] < map.dim[axis];
        for (u32 column = x; column != x + map.box[0]; column += 16 / size, to += 16) {  // the unit that is swizzled
          const u32 bytes = inside && column < map.dim[0] ? min(16u, (map.dim[0] - column) * size) : 0;
          memcpy(__builtin_memset(swizzled(to, row_bytes), 0, 16), row + (u64)column * size, bytes);
        }
      }
  update(barrier, 0, first - to);
}

template <int COUNT> void setmaxnreg_dec() {}
template <int COUNT> void setmaxnreg_inc() {}
inline void fence_for_wgmma() {}
inline void wgmma_fence() {}
inline void wgmma_commit() {}
template <int PENDING> void wgmma_wait() {}
template <class T> void fence_register(T&) {}

inline u32 start_of(u64 descriptor) { return (descriptor & 0x3fff) << 4; }

// The terms of one line of an operand in shared memory: 32 bytes of them.
template <class T> void read_line(float* terms, u64 descriptor, bool transposed, u32 line) {
  for (u32 k = 0; k < 32 / sizeof(T); ++k) {
    const u32 address = emulator_operand_address(start_of(descriptor), transposed, line, k, sizeof(T));
    terms[k] = widen(*(const T*)__cvta_shared_to_generic(address));
  }
}

// compiler.py puts a call of this in place of the instruction. `a` is a descriptor, or this thread's fragment.
template <class A, class B, int SUMS, class Operand>
void wgmma(float (&sums)[SUMS], const Operand& a, u64 b, int accumulate, bool a_transposed, bool b_transposed) {
  const u32 lane = threadIdx.x % 32;
  float rows[2][32];
  if constexpr (same<Operand, u64>) {
    for (int h = 0; h < 2; ++h) read_line<A>(rows[h], a, a_transposed, threadIdx.x % 128 / 32 * 16 + 8 * h + lane / 4);
  } else {
    const Offer* lanes = emulator_exchange(~0u, a, sizeof a);
    for (int h = 0; h < 2; ++h)
      for (int k = 0; k < 16; ++k) rows[h][k] = widen(((const A*)(lanes + lane / 4 * 4 + k % 8 / 2))[(h + k / 8 * 2) * 2 + k % 2]);
  }
  const auto widened = [](u16 bits) { return widen(*(const B*)&bits); };
  const float* values = sizeof(B) == 1 ? values_of<u8>(widened) : values_of<u16>(widened);
  if (!accumulate) __builtin_memset(sums, 0, sizeof sums);
  emulator_wgmma(sums, SUMS / 2, rows, emulator_dynamic_shared - DYNAMIC_START, start_of(b), b_transposed, sizeof(B), values);
}
