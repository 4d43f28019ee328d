// Tiles in registers, as the tensor cores hold them.
//
// Accumulators have one layout for mma.sync and for WGMMA. Of each 16 rows, lane 4g + t holds rows g and g + 8; and of
// each 8 columns, columns 2t and 2t + 1. They are flat arrays: element 4j + 2h + e is row g + 8h, column 8j + 2t + e.

// Two FLOATs as a pair of the 16-bit type T.
template <class T> INLINE u32 pack_pair(float low, float high) {
  return same<T, f16> ? to_halves(low, high) : to_bfloats(low, high);
}

// sum += a (16x16) times b (16x8), across a warp, for the 16-bit type T.
template <class T> INLINE void mma_sync(float (&sum)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  if constexpr (same<T, f16>) mma_f16(sum, a, b);
  else mma_bf16(sum, a, b);
}

// The first or the second two of the four 8-bit values in `word`, as a pair of the 16-bit type T. It is exact.
template <class T, class Narrow> INLINE u32 widen_pair(u32 word, int second) {
  if constexpr (same<Narrow, i8> || same<Narrow, u8>) {
    // A byte in the low bits of 2^23 is that FLOAT plus the byte, which is quicker than a conversion.
    constexpr float OFFSET = 8388608.f + (same<Narrow, i8> ? 128 : 0);
    const u32 bytes = same<Narrow, i8> ? word ^ 0x80808080u : word;
    const auto value = [&](int i) { return __uint_as_float(__byte_perm(bytes, 0x4b000000u, 0x7440 + i)) - OFFSET; };
    return pack_pair<T>(value(2 * second), value(2 * second + 1));
  } else if constexpr (same<Narrow, e5m2> || (same<Narrow, e4m3> && __CUDA_ARCH__ >= 890)) {
    u32 halves;
    if constexpr (same<Narrow, e5m2>) halves = __byte_perm(word, 0, second ? 0x3424 : 0x1404);
    else halves = halves_from_e4m3(word >> 16 * second);
    return same<T, f16> ? halves : to_bfloats(from_half(halves), from_half(halves >> 16));
  } else {
    return pack_pair<T>(widen(Narrow{(u8)(word >> 16 * second)}), widen(Narrow{(u8)(word >> (16 * second + 8))}));
  }
}

// Pair `i` of a pack, in the 16-bit type T, which the pack either has or is widened to.
template <class T, class Stored, int V> INLINE u32 pair_of(const Pack<Stored, V>& pack, int i) {
  if constexpr (sizeof(Stored) == 2) return pack.words[i];
  else return widen_pair<T, Stored>(pack.words[i / 2], i % 2);
}

// Four neighbouring threads hold 32 columns of two rows, each in four runs of 2. Afterwards each has one run of 8.
// A run takes SIZE registers: fewer than 4 if it is of one row, or packed.
template <int SIZE = 4, class T> INLINE void exchange_runs(T* sums) {
  FOR(level, 2) FOR(run, 4) if (!(run >> level & 1)) FOR(i, SIZE) {
    T &low = sums[SIZE * run + i], &high = sums[SIZE * (run + (1 << level)) + i];
    const bool upper = threadIdx.x >> level & 1;
    const T received = __shfl_xor_sync(~0u, upper ? low : high, 1 << level);
    low = upper ? received : low, high = upper ? high : received;
  }
}

// The scales of one block of K, for a thread's two rows, and for its columns: all of them, or one if they share it.
template <int COLUMNS> struct BlockScales {
  float rows[2], columns[COLUMNS];
  // Tensor cores truncate as they add, so their sums move into `totals`, which round, after a short stretch of K.
  template <int COUNT> INLINE void promote(float (&totals)[COUNT], const float (&sums)[COUNT]) const {
    FOR(i, COUNT) totals[i] += sums[i] * (rows[i / 2 % 2] * columns[(i / 4 * 2 + i % 2) % COLUMNS]);
  }
};
