// B runs across K. LANES lanes read the block's part of a row, and a thread takes DEEP neighbouring rows.
constexpr int LANES = LINES / RUN;
const Index N = $n;
const Index first_n = column_block * WIDE;
struct Terms { Pack<B, RUN> runs[DEEP]; };
const auto term = [&](Index start, int d) { return start + lane / LANES * DEEP + d; };
const auto exists = [&](Index start, int d) { return K % STEP == 0 || term(start, d) < K; };
const auto prefetch_first = [&](u32 terms) {
  const u32 bytes = (N - first_n < LINES ? N - first_n : LINES) * sizeof(B);
  for (Index k = threadIdx.x; k < terms; k += THREADS) prefetch_run(b_line(0) + (begin + k) * $b_k_stride, bytes);
};
const B* const column = b_line(first_n + lane % LANES * RUN < N ? lane % LANES * RUN : 0);
const auto fetch = [&](Terms& to, Index start) {
  FOR(d, DEEP) to.runs[d] = exists(start, d) ? load_once<RUN>(column + term(start, d) * $b_k_stride) : Pack<B, RUN>{};
};

Sum sums[MOST_M][RUN] = {};
const auto add = [&](const Terms& b, Index start) {
  FOR(m, MOST_M) {
    Pack<A, DEEP> whole = {};
    if ($a_in_runs && exists(start, 0)) whole = load<DEEP>(a_line(m) + term(start, 0));
    FOR(d, DEEP) {
      const Sum a = $a_in_runs ? whole[d] : exists(start, d) ? widen(a_line(m)[term(start, d) * $a_k_stride]) : 0;
      FOR(e, RUN) sums[m][e] += a * (Sum)b.runs[d][e];
    }
  }
};
const auto gather = [&] {
  FOR(m, MOST_M) FOR(e, RUN) {
    UNROLL for (int apart = LANES; apart < 32; apart *= 2) sums[m][e] += __shfl_xor_sync(~0u, sums[m][e], apart);
    if (lane < LANES) gathered[warp][m][lane * RUN + e] = sums[m][e];
  }
};
