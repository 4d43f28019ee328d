// Eight lanes, four apart, each hold eight columns of their own rows. Returns the sum of column `lane / 4`.
// At each level a lane keeps half of its columns and passes on the others, so this takes 7 shuffles and not 24.
INLINE float sum_down_columns(float (&columns)[8]) {
  UNROLL for (int kept = 4; kept; kept /= 2) {
    const bool upper = threadIdx.x & 4 * kept;
    FOR(i, 4) if (i < kept) {
      const float own = upper ? columns[i + kept] : columns[i], passed = upper ? columns[i] : columns[i + kept];
      columns[i] = own + __shfl_xor_sync(~0u, passed, 4 * kept);
    }
  }
  return columns[0];
}
