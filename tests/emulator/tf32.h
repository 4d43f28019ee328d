// backends/generated/include/tf32.cuh in plain C++.
inline void mma_tf32(float (&sum)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  const u32 mine[] = {a[0], a[1], a[2], a[3], b[0], b[1]};
  const Offer* lanes = emulator_exchange(~0u, mine, sizeof mine);
  const auto value = [&](int lane, int i) { return __uint_as_float(((const u32*)(lanes + lane))[i] & 0xffffe000u); };
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 8; ++k)
      sum[i] += value(lane / 4 * 4 + k % 4, i / 2 + k / 4 * 2) * value((lane % 4 * 2 + i % 2) * 4 + k % 4, 4 + k / 4);
}
