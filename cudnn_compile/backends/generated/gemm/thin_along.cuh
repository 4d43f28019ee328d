// Both operands run along K. Four lanes read 64 bytes of a line, DEEP times over, so the block reads long runs of each.
struct Terms { Pack<B, RUN> runs[DEEP][LINES / 8]; };
const auto term = [&](Index start, int d) { return start + lane % 4 * RUN + d * 4 * RUN; };
const auto exists = [&](Index start, int d) { return K % STEP == 0 || term(start, d) < K; };
const auto prefetch_first = [&](u32 terms) {
  if (threadIdx.x < LINES) prefetch_run(b_line(threadIdx.x) + begin, terms * sizeof(B));
};
const auto fetch = [&](Terms& to, Index start) {
  FOR(line, LINES / 8) {
    const B* from = b_line(line * 8 + lane / 4) + term(start, 0);
    FOR(d, DEEP) to.runs[d][line] = exists(start, d) ? load_once<RUN>(from + d * 4 * RUN) : Pack<B, RUN>{};
  }
};
const auto a_run = [&](Index m, Index start, int d) {
  return exists(start, d) ? load<RUN>(a_line(m) + term(start, 0) + d * 4 * RUN) : Pack<A, RUN>{};
};

#if $tensor_cores
// The runs go straight into fragments. That permutes K within four runs, but in A and B alike.
typedef $type T;
constexpr int OCTETS = (MOST_M + 7) / 8;
float sums[LINES / 16][OCTETS][4] = {};
const auto add = [&](const Terms& b, Index start) {
  FOR(d, DEEP) FOR(octet, OCTETS) {
    const auto a = a_run(octet * 8 + lane / 4, start, d);
    FOR(g, LINES / 16) FOR(quad, RUN / 4) {
      const auto &upper = b.runs[d][2 * g], &lower = b.runs[d][2 * g + 1];
      const int first = 2 * quad, second = first + 1;
      mma_sync<T>(sums[g][octet],
                  {pair_of<T>(upper, first), pair_of<T>(lower, first), pair_of<T>(upper, second), pair_of<T>(lower, second)},
                  {pair_of<T>(a, first), pair_of<T>(a, second)});
    }
  }
};
const auto gather = [&] {
  FOR(g, LINES / 16) FOR(octet, OCTETS) FOR(i, 4)
    gathered[warp][octet * 8 + lane % 4 * 2 + i % 2][g * 16 + i / 2 * 8 + lane / 4] = sums[g][octet][i];
};
#else
Sum sums[MOST_M][LINES / 8] = {};
const auto add = [&](const Terms& b, Index start) {
  FOR(d, DEEP) FOR(m, MOST_M) {
    const auto a = a_run(m, start, d);
    FOR(line, LINES / 8) FOR(e, RUN) sums[m][line] += (Sum)a[e] * (Sum)b.runs[d][line][e];
  }
};
const auto gather = [&] {
  FOR(m, MOST_M) FOR(line, LINES / 8) {
    FOR(step, 2) sums[m][line] += __shfl_xor_sync(~0u, sums[m][line], 1 << step);
    if (lane % 4 == 0) gathered[warp][m][line * 8 + lane / 4] = sums[m][line];
  }
};
#endif
