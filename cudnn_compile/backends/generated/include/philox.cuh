// The random stream, as docs/rng.md fixes it. Each function draws N elements from row-major index `first` on.
// N is 1, 2, 4 or 8, and divides `first`, so that they share one counter.
struct Digits {
  u32 words[4];
  INLINE u32 operator[](u32 lane) const {
    const u32 word = lane & 4 ? (lane & 2 ? words[3] : words[2]) : (lane & 2 ? words[1] : words[0]);
    return lane & 1 ? word >> 16 : word & 0xffff;
  }
};

INLINE Digits philox(u64 seed, u64 offset, u64 index, u32 plane) {
  u32 a = (u32)(index >> 3), b = (u32)(index >> 35) | plane << 30, c = (u32)offset, d = (u32)(offset >> 32);
  FOR(round, 10) {
    u32 p_high, p_low, q_high, q_low;
    multiply_wide(0xD2511F53u, a, p_high, p_low);
    multiply_wide(0xCD9E8D57u, c, q_high, q_low);
    a = q_high ^ b ^ ((u32)seed + round * 0x9E3779B9u);
    c = p_high ^ d ^ ((u32)(seed >> 32) + round * 0xBB67AE85u);
    b = q_low, d = p_low;
  }
  return {{a, b, c, d}};
}

template <int N> INLINE u32 lane_of(u64 first, int e) { return ((u32)first & (8 - N)) + e; }

// Bit i tells whether element i of the counter is below `threshold`, on all 64 bits.
INLINE u32 below_threshold(u64 seed, u64 offset, u64 index, u64 threshold) {
  u32 below = 0, tied = 0xff;
  _Pragma("unroll 1") for (u32 plane = 0; plane < 4 && tied; ++plane) {
    const Digits digits = philox(seed, offset, index, plane);
    const u32 limit = (u32)(threshold >> (48 - 16 * plane)) & 0xffff;
    FOR(lane, 8) {
      if (digits[lane] < limit) below |= tied & 1 << lane;
      if (digits[lane] != limit) tied &= ~(1 << lane);
    }
  }
  return below;
}

template <int N, class R> INLINE void draw_bernoulli(R* to, u64 seed, u64 offset, u64 first, u64 threshold) {
  // Two lanes at a time. A digit, clamped to within 1 of the limit, maps linearly to the bits of a bfloat16: 1 below
  // the limit, 0 above it, and between them a pattern that marks a tie.
  constexpr u32 BOTH = 0x10001, ONE = 0x3f80, TIE = ONE / 2 & ~ONE;
  const u32 limit = (u32)(threshold >> 48), low = limit ? limit - 1 : 0, high = limit < 0xffff ? limit + 1 : limit;
  Digits kept = philox(seed, offset, first, 0);
  FOR(w, 4) {
    const u32 clamped = __vminu2(__vmaxu2(kept.words[w], low * BOTH), high * BOTH);
    kept.words[w] = ((limit + 1) * BOTH - clamped) * (ONE / 2);
  }
  if ((kept.words[0] | kept.words[1] | kept.words[2] | kept.words[3]) & TIE * BOTH) {
    const u32 below = below_threshold(seed, offset, first, threshold);
    FOR(w, 4) kept.words[w] = ((below >> 2 * w & 1) | (below >> 2 * w & 2) << 15) * ONE;
  }
  FOR(e, N) to[e] = __uint_as_float(kept[lane_of<N>(first, e)] << 16);
}

// The leading 32 or 64 bits of each element's number.
template <int N, class Word> INLINE void draw_bits(Word* to, u64 seed, u64 offset, u64 first) {
  FOR(e, N) to[e] = 0;
  FOR(plane, (int)sizeof(Word) / 2) {
    const Digits digits = philox(seed, offset, first, plane);
    FOR(e, N) to[e] = to[e] << 16 | digits[lane_of<N>(first, e)];
  }
}

template <int N> INLINE void draw_uniform(float* to, u64 seed, u64 offset, u64 first, float largest) {
  u32 bits[N];
  draw_bits<N>(bits, seed, offset, first);
  FOR(e, N) to[e] = fminf((bits[e] >> 8) * 0x1p-24f, largest);
}
template <int N> INLINE void draw_uniform(double* to, u64 seed, u64 offset, u64 first, double) {
  u64 bits[N];
  draw_bits<N>(bits, seed, offset, first);
  FOR(e, N) to[e] = (bits[e] >> 11) * 0x1p-53;
}

template <int N, class R> INLINE void draw_normal(R* to, u64 seed, u64 offset, u64 first) {
  constexpr int PAIRS = (N + 1) / 2;
  u32 bits[2 * PAIRS];
  draw_bits<2 * PAIRS>(bits, seed, offset, first & ~1ull);
  FOR(p, PAIRS) {
    const R radius = sqrt(-2 * log((R)((float)((u64)bits[2 * p] + 1) * 0x1p-32f)));
    const R turn = (bits[2 * p + 1] >> 8) * (R)0x1p-23;
    const R even = radius * cospi(turn), odd = radius * sinpi(turn);
    if constexpr (N == 1) to[0] = first & 1 ? odd : even;
    else to[2 * p] = even, to[2 * p + 1] = odd;
  }
}
