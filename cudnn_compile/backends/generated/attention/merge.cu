// Joins the slices of attention. A thread makes one element of O, from BATCH slices at a time whose loads overlap.
$common
constexpr int BATCH = SLICES < 16 ? SLICES : 16;

extern "C" __global__ void __launch_bounds__($threads) $entry($parameters) {
  $finish
  const Index element = (Index)blockIdx.x * $threads + threadIdx.x, row = element / DV;
  const Count d = element % DV;
  launch_dependents();
  grid_dependency_wait();
  if (element < $elements) {
    Sum top = -INFINITE, sum = 0, total = 0;
    for (int first = 0; first < SLICES; first += BATCH) {
      Sum sums[BATCH], tops[BATCH], totals[BATCH];
      FOR(i, BATCH) {
        const Sum* part = $partial + (row * SLICES + min(first + i, SLICES - 1)) * (DV + 2);
        sums[i] = part[d], tops[i] = first + i < SLICES ? part[DV] : (Sum)-INFINITE, totals[i] = part[DV + 1];
      }
      const Sum before = top;
      FOR(i, BATCH) top = fmax(top, tops[i]);
      const Sum faded = exp(before - offset_for(top));
      sum *= faded, total *= faded;
      FOR(i, BATCH) {
        const Sum fade = exp(tops[i] - offset_for(top));
        sum += fade * sums[i], total += fade * totals[i];
      }
    }
    finish_row(row / QUERY_ROWS / HEADS, row / QUERY_ROWS % HEADS, row % QUERY_ROWS, d, sum, top, total);
  }
  report_maxima();
}
