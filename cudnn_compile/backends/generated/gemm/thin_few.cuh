// As thin_along.cuh, for up to 8 rows on the tensor cores, in one round trip to memory where that takes several.
//
// B is the tensor cores' second operand. That takes twice the instructions, but its runs are then fragments as they are
// loaded, and no move between registers waits for them while other loads have yet to start. A is loaded along with B.
typedef $type T;
constexpr bool A_IS_HELD = $a_is_held;  // in shared memory, once the prologue has run
struct Terms { Pack<B, RUN> b[DEEP][LINES / 8]; Pack<A, RUN> a[DEEP]; };
const B* own_lines[LINES / 8];
FOR(line, LINES / 8) own_lines[line] = b_line(line * 8 + lane / 4) + lane % 4 * RUN;
const A* const own_row = a_line(lane / 4) + lane % 4 * RUN;
const auto exists = [&](Index start, int d) { return K % STEP == 0 || start + lane % 4 * RUN + d * 4 * RUN < K; };
const auto prefetch_first = [&](u32 terms) {
  if (threadIdx.x < LINES) prefetch_run(b_line(threadIdx.x) + begin, terms * sizeof(B));
};
const auto a_run = [&](Index start, int d) { return exists(start, d) ? load<RUN>(own_row + start + d * 4 * RUN) : Pack<A, RUN>{}; };
const auto fetch = [&](Terms& to, Index start) {
  FOR(line, LINES / 8) FOR(d, DEEP)
    to.b[d][line] = exists(start, d) ? load_once<RUN>(own_lines[line] + start + d * 4 * RUN) : Pack<B, RUN>{};
  if constexpr (!A_IS_HELD) FOR(d, DEEP) to.a[d] = a_run(start, d);
};

float sums[LINES / 8][4] = {};
const auto add = [&](const Terms& terms, Index start) {
  FOR(d, DEEP) {
    const auto a = A_IS_HELD ? a_run(start, d) : terms.a[d];
    FOR(quad, RUN / 4) FOR(line, LINES / 8) {
      const int first = 2 * quad, second = first + 1;
      const auto& b = terms.b[d][line];
      mma_sync<T>(sums[line], {pair_of<T>(a, first), 0, pair_of<T>(a, second), 0}, {pair_of<T>(b, first), pair_of<T>(b, second)});
    }
  }
};
const auto gather = [&] {
  FOR(line, LINES / 8) FOR(e, 2) gathered[warp][lane / 4][line * 8 + lane % 4 * 2 + e] = sums[line][e];
};
