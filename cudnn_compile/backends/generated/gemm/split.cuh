// FLOAT operands in the BFLOAT16 parts that gather.cu writes. K is gone over for each of six pairs of planes, in as many
// steps each: three pairs whose products are 2^14 times too large, two that are 2^7 times, then the first parts. Only that
// last pair is large enough to need short chains.
struct SplitChains {
  static constexpr bool SEVERAL = true;
  static INLINE int steps() { return $steps; }
  static INLINE int length_from(int step) { return step >= 5 * steps() ? 2 : (step < 3 * steps() ? 3 : 5) * steps() - step; }
  static INLINE float scale_at(int step) { return step >= 5 * steps() ? 1 : step < 3 * steps() ? 0x1p-14f : 0x1p-7f; }
};

// Each hexadecimal digit is the plane for one pair, the first lowest.
INLINE u32 plane_of_a(int pair) { return 0x021231 >> pair * 4 & 3; }
INLINE u32 plane_of_b(int pair) { return 0x012213 >> pair * 4 & 3; }
