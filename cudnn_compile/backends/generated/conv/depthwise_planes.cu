// A depthwise convolution in any layout, with a filter of any size, on the CUDA cores.
//
// A plane is one channel of one image. A block takes a tile of TALL rows by STRIPS runs of WIDE results in each of PLANES
// planes, and stages the patches under it as FLOAT. A thread sums a run at a time, row by row of the filter.
$slides
typedef $type T;
constexpr int THREADS = $threads, PLANES = $planes, TALL = $tall, STRIPS = $strips, WIDE = $wide, SPAN = $span;
constexpr int PATCH_ROWS = $patch_rows, PATCH_COLUMNS = $patch_columns, PITCH = $pitch, FILTER_PITCH = $filter_pitch;
constexpr int SHIFT = Columns::FIRST & 3;  // a patch starts so many columns early, at a multiple of 4
constexpr int VECTOR = $vector, PIECES = PATCH_COLUMNS / VECTOR, BATCH = $batch;  // how it is loaded
constexpr bool CHANNELS_LAST = $channels_last;
constexpr Index CHANNELS = $channels;

struct alignas(16) Shared { float patches[PLANES][PATCH_ROWS][PITCH], filters[PLANES][Rows::TAPS][FILTER_PITCH]; };
static_assert(sizeof(Shared) == $room);

extern "C" __global__ void __launch_bounds__(THREADS) $entry($parameters) {
  DYNAMIC_SHARED(memory);
  Shared& shared = *(Shared*)memory;
  const u32 ACROSS = (Columns::results() - 1) / (STRIPS * WIDE) + 1, BANDS = (Rows::results() - 1) / TALL + 1;
  const i64 X_IMAGE = $x_image, X_CHANNEL = $x_channel, X_ROW = $x_row, X_COLUMN = $x_column;
  const Index ALL_PLANES = $all_planes, first_plane = (Index)(blockIdx.x / (ACROSS * BANDS)) * PLANES;
  const u32 first_strip = blockIdx.x % ACROSS * STRIPS, first_row = blockIdx.x / ACROSS % BANDS * TALL;
  const int start = Rows::start(first_row), top = max(start, 0), left = Columns::start(first_strip * WIDE) - SHIFT;
  const auto plane_at = [&](u32 within) { return min(first_plane + within, ALL_PLANES - 1); };
  FilterCopy<THREADS, PLANES, Rows::TAPS * Columns::TAPS> copy;
  launch_dependents();
  grid_dependency_wait();
  copy.read([&](u32 within, u32 tap) {
    const Index channel = plane_at(within) % CHANNELS;
    return $weight_at;
  });
  _Pragma("unroll 1") for (u32 first = threadIdx.x; first < PLANES * PATCH_ROWS * PIECES; first += BATCH * THREADS) {
    Pack<T, VECTOR> held[BATCH];
    float* targets[BATCH];
    FOR(i, BATCH) {
      const u32 piece = min(first + i * THREADS, PLANES * PATCH_ROWS * PIECES - 1u);
      const u32 within = CHANNELS_LAST ? piece % PLANES : piece / (PATCH_ROWS * PIECES);
      const u32 place = CHANNELS_LAST ? piece / PLANES : piece % (PATCH_ROWS * PIECES);
      const int row = top + place / PIECES, column = left + place % PIECES * VECTOR;
      const Index plane = plane_at(within);
      const T* const from = $image + ((i64)(plane / CHANNELS) * X_IMAGE + (i64)(plane % CHANNELS) * X_CHANNEL + row * X_ROW + column * X_COLUMN);
      held[i] = load_if(row < Rows::elements() && (u32)column < Columns::elements(), (const Pack<T, VECTOR>*)from);
      targets[i] = &shared.patches[within][row - top][column - left];
    }
    FOR(i, BATCH) {
      float values[VECTOR];
      FOR(e, VECTOR) values[e] = held[i][e];
      store(targets[i], values);
    }
  }
  copy.write([&](u32 within, u32 tap) { return &shared.filters[within][tap / Columns::TAPS][tap % Columns::TAPS]; });
  __syncthreads();

  // Neighbouring threads take two rows in turn, which keeps their reads in different banks.
  constexpr u32 TURN = TALL % 2 ? 1 : 2;
  _Pragma("unroll 1") for (u32 run = threadIdx.x; run < PLANES * TALL * STRIPS; run += THREADS) {
    const u32 within = run / (TALL * STRIPS), own_strip = run / TURN % STRIPS;
    const int own_row = run % (TALL * STRIPS) / (TURN * STRIPS) * TURN + run % TURN;
    const u32 row = first_row + own_row, strip = first_strip + own_strip;
    if (first_plane + within >= ALL_PLANES || row >= Rows::results() || strip * WIDE >= Columns::results()) continue;
    const Index plane = first_plane + within;
    $fetch

    float sums[WIDE] = {};
    const int end = min(start + Rows::end_under(own_row), Rows::elements());
    for (int seen_row = max(start + Rows::first_under(own_row), 0); seen_row < end; ++seen_row) {
      const int r = Rows::tap(seen_row - start, own_row);
      if (r < 0) continue;
      const float* const line = &shared.patches[within][seen_row - top][own_strip * (WIDE / Columns::UP * Columns::DOWN)];
      Pack<float, 4> seen[(SHIFT + SPAN + 3) / 4], weights[(Columns::TAPS + 3) / 4];
      FOR(i, (SHIFT + SPAN + 3) / 4) seen[i] = load<4>(line + 4 * i);
      FOR(i, (Columns::TAPS + 3) / 4) weights[i] = load<4>(&shared.filters[within][r][4 * i]);
      FOR(s, Columns::TAPS) FOR(column, WIDE) {
        const int j = Columns::seen(column, s) + SHIFT;
        if (j >= SHIFT) sums[column] += seen[j / 4][j % 4] * weights[s / 4][s % 4];
      }
    }
    $store
  }
}
