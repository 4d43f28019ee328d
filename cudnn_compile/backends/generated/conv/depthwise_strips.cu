// A depthwise convolution with channels last, on the CUDA cores.
//
// A thread keeps the weights of WIDTH channels in registers, and goes down a band of a strip of WIDE columns. It loads
// each row of the image once, and adds it to all the rows of results that meet it. The rows of the next DEPTH steps are
// asked for together, since a wait for one load in a loop waits for all; and L2 is asked for those FAR steps ahead.
// Neighbouring threads take the LANES vectors of a chunk of channels, and then the next strip.
$slides
typedef $type T;
constexpr int THREADS = $threads, WIDTH = $width, WIDE = $wide, SPAN = $span, LANES = $lanes, DEPTH = $depth, FAR = $far;
constexpr int BAND = $band, LAG = $lag, OPEN = (LAG + 1) * Rows::UP;  // steps, steps, and rows of results under way
constexpr int TAPS = Rows::TAPS * Columns::TAPS, CHUNK = LANES * WIDTH;
constexpr Index CHANNELS = $channels, CHUNKS = (CHANNELS - 1) / CHUNK + 1;

extern "C" __global__ void __launch_bounds__(THREADS, $resident) $entry($parameters) {
  __shared__ __align__(16) float filters[TAPS][CHUNK + WIDTH];
  const u32 STRIPS = (Columns::results() - 1) / WIDE + 1, BANDS = (Rows::results() - 1) / (BAND * Rows::UP) + 1;
  const i64 X_IMAGE = $x_image, X_ROW = $x_row, X_COLUMN = $x_column;
  const Index IMAGES = $images, thread = (Index)(blockIdx.x / CHUNKS) * THREADS + threadIdx.x, place = thread / LANES;
  const Index first_channel = blockIdx.x % CHUNKS * CHUNK, own_channel = first_channel + thread % LANES * WIDTH;
  const bool is_real = place < IMAGES * BANDS * STRIPS && own_channel < CHANNELS;
  const Index image = is_real ? place / (BANDS * STRIPS) : 0, vector = is_real ? own_channel / WIDTH : 0;
  const u32 strip = place % STRIPS, first_row = place / STRIPS % BANDS * (BAND * Rows::UP);
  const int top = Rows::start(first_row), left = Columns::start(strip * WIDE);
  const int steps = min((Rows::results() - first_row - 1) / Rows::UP + 1, (u32)BAND) + LAG;
  const u32 bottom = max(0, min(top + steps * Rows::DOWN, Rows::elements()));

  // Steps that meet only the padding, above the image and below it, multiply nothing.
  int step = min(LAG, max(0, -top) / Rows::DOWN);
  const int end = ((int)bottom - top + Rows::DOWN - 1) / Rows::DOWN;

  const T* line = $image + ((i64)image * X_IMAGE + (top + step * Rows::DOWN) * X_ROW + left * X_COLUMN + (i64)vector * WIDTH);

  // These take rows that count from the present step's first, which is at `line`.
  const auto has = [&](int row, int column) {
    return (u32)(top + step * Rows::DOWN + row) < bottom && (u32)(left + column) < Columns::elements();
  };
  Pack<T, WIDTH> ahead[DEPTH * Rows::DOWN][SPAN];
  const auto ask = [&](int first) {
    FOR(i, DEPTH * Rows::DOWN) FOR(j, SPAN)
      ahead[i][j] = load_if(has(first + i, j), (const Pack<T, WIDTH>*)(line + (first + i) * X_ROW + j * X_COLUMN));
  };
  const auto ask_l2 = [&](int first) {  // the threads that share a sector each ask for another column
    constexpr int OWN = WIDE / Columns::UP * Columns::DOWN, SHARING = 32 / sizeof(T) / WIDTH;
    FOR(i, Rows::DOWN) FOR(turn, (OWN - 1) / SHARING + 1) {
      const int j = (turn * SHARING + threadIdx.x % SHARING) % OWN - Columns::FIRST;
      if (has(first + i, j)) prefetch(line + (first + i) * X_ROW + j * X_COLUMN);
    }
  };
  const auto weight_at = [&](u32 within, u32 tap) {
    const Index channel = CHANNELS % CHUNK ? min(first_channel + within, CHANNELS - 1) : first_channel + within;
    return $weight_at;
  };
  // The weights pass through shared memory, since a thread's own lie far from its neighbours'.
  FilterCopy<THREADS, CHUNK, TAPS> copy;
  launch_dependents();
  if (blockIdx.x < CHUNKS) copy.prefetch(weight_at);
  grid_dependency_wait();
  copy.read(weight_at);
  ask(0);
  FOR(later, FAR - DEPTH) ask_l2((DEPTH + later) * Rows::DOWN);
  $fetch_for_all_rows
  copy.write([&](u32 within, u32 tap) { return &filters[tap][within]; });
  __syncthreads();
  if (!is_real) return;
  Pack<float, WIDTH> weights[Rows::TAPS][Columns::TAPS];
  FOR(r, Rows::TAPS) FOR(s, Columns::TAPS) weights[r][s] = load<WIDTH>(&filters[r * Columns::TAPS + s][thread % LANES * WIDTH]);

  float sums[OPEN][WIDE][WIDTH] = {};
  // Runs `add`, stores the rows that are then finished, and moves the others up. That costs a multiply-add nothing.
  const auto take_step = [&](auto add) {
    bool live[Rows::UP];
    u32 rows[Rows::UP];
    FOR(i, Rows::UP) {
      const u32 row = first_row + (step - LAG) * Rows::UP + i;
      live[i] = step >= LAG && step < steps && (Rows::results() % Rows::UP == 0 || row < Rows::results());
      rows[i] = live[i] ? row : first_row;
    }
    $fetch
    add();
    $store
    FOR(row, OPEN) FOR(column, WIDE) FOR(e, WIDTH)
      sums[row][column][e] = row + Rows::UP < OPEN ? sums[(row + Rows::UP) % OPEN][column][e] : 0;
    ++step, line += Rows::DOWN * X_ROW;
  };
  _Pragma("unroll 1") while (step < end) {
    float seen[DEPTH * Rows::DOWN][SPAN][WIDTH];
    FOR(i, DEPTH * Rows::DOWN) FOR(j, SPAN) FOR(e, WIDTH) seen[i][j][e] = ahead[i][j][e];
    ask(DEPTH * Rows::DOWN);
    FOR(slot, DEPTH) take_step([&] {
      if (FAR) ask_l2(FAR * Rows::DOWN);
      FOR(i, Rows::DOWN) FOR(r, Rows::TAPS) FOR(j, SPAN) FOR(s, Columns::TAPS) FOR(e, WIDTH) {
        const int row = Rows::result(i, r) + LAG * Rows::UP, column = Columns::result(j, s);
        if (Rows::meet(i, r) && Columns::meet(j, s) && column >= 0 && column < WIDE)
          sums[row][column][e] += seen[slot * Rows::DOWN + i][j][e] * weights[r][s][e];
      }
    });
  }
  _Pragma("unroll 1") while (step < steps) take_step([] {});
}
