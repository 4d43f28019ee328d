// The weight gradient of a depthwise convolution in channels-last layout.
//
// A thread owns CHANNELS channels and keeps every tap's sum in registers. A team of LANES threads walks down a strip of
// DY that is WIDE columns wide, holding its last WINDOW rows, so that each value loaded feeds many multiply-adds. A block
// adds up its teams and writes one slice of partial sums.
$geometry
typedef $x_type X;
typedef $dy_type Dy;
constexpr int CHANNELS = $channels, WIDE = $wide, TALL = $tall, LANES = $lanes, TEAMS = $teams, SLICES = $slices;
constexpr int SPAN = (WIDE - 1) * STRIDE_W + (S - 1) * DILATE_W + 1;
constexpr int GROUPS = (C / CHANNELS + LANES - 1) / LANES;

extern "C" __global__ void __launch_bounds__(LANES * TEAMS, $blocks_per_sm) $entry($parameters) {
  const int STRIPS = (Q + WIDE - 1) / WIDE, BANDS = (P + TALL - 1) / TALL;
  // The shuffle tells the compiler that a warp is all in one team.
  const int lane = threadIdx.x % LANES, team = LANES % 32 ? threadIdx.x / LANES : __shfl_sync(~0u, threadIdx.x / LANES, 0);
  const int slice = blockIdx.x / GROUPS, first_channel = blockIdx.x % GROUPS * LANES * CHANNELS;
  const int channel = first_channel + lane * CHANNELS < C ? first_channel + lane * CHANNELS : 0;
  float sums[R][S][CHANNELS] = {};
  grid_dependency_wait();

  for (int item = slice * TEAMS + team; item < IMAGES * BANDS * STRIPS; item += SLICES * TEAMS) {
    const int first_q = item % STRIPS * WIDE, first_p = item / STRIPS % BANDS * TALL, image = item / (STRIPS * BANDS);
    const int first_w = first_q * STRIDE_W - PAD_W, rows = P - first_p < TALL ? P - first_p : TALL;
    const int first_h = first_p * STRIDE_H - PAD_H;
    const X* x = $x + ((i64)image * X_IMAGE + (i64)first_h * X_ROW + (i64)first_w * X_COLUMN + channel);
    const Dy* dy = $dy + ((i64)image * DY_IMAGE + (i64)first_p * DY_ROW + (i64)first_q * DY_COLUMN + channel);
    const auto real_x = [&](int step, int phase) { return (u32)(first_h + step * STRIDE_H + phase) < H; };

    // Step t brings in row t of the strip of DY, and the STRIDE_H rows of X from t * STRIDE_H on.
    Pack<X, CHANNELS> next_x[STRIDE_H][SPAN] = {};
    Pack<Dy, CHANNELS> next_dy[WIDE] = {};
    const auto fetch = [&](int step) {
      if (step < rows) {
        const Dy* line = dy + (i64)step * DY_ROW;
        FOR(j, WIDE) if (Q % WIDE == 0 || first_q + j < Q) next_dy[j] = load<CHANNELS>(line + j * DY_COLUMN);
      }
      FOR(phase, STRIDE_H) if (real_x(step, phase)) {
        const X* line = x + (i64)(step * STRIDE_H + phase) * X_ROW;
        FOR(j, SPAN) {
          const bool inside = j >= PAD_W && (STRIPS - 1) * WIDE * STRIDE_W - PAD_W + j < W;  // in every strip
          if (inside || (u32)(first_w + j) < W) next_x[phase][j] = load<CHANNELS>(line + j * X_COLUMN);
        }
      }
    };
    float window[WINDOW][WIDE][CHANNELS] = {};
    fetch(0);
    _Pragma("unroll 1") for (int base = 0; base < rows + WINDOW - 1; base += WINDOW) {
      FOR(turn, WINDOW) {
        const int step = base + turn;
        float line[STRIDE_H][SPAN][CHANNELS];
        FOR(c, CHANNELS) {
          FOR(j, WIDE) window[turn][j][c] = next_dy[j][c];
          FOR(phase, STRIDE_H) FOR(j, SPAN) line[phase][j][c] = next_x[phase][j][c];
        }
        if (step + 1 < rows + WINDOW - 1) fetch(step + 1);
        FOR(r, R) {
          const int back = r * DILATE_H / STRIDE_H, phase = r * DILATE_H % STRIDE_H;
          if (real_x(step, phase) && (u32)(step - back) < (u32)rows) {
            FOR(j, WIDE) if (Q % WIDE == 0 || first_q + j < Q) FOR(s, S) FOR(c, CHANNELS)
              sums[r][s][c] += window[(turn + WINDOW - back) % WINDOW][j][c] * line[phase][j * STRIDE_W + s * DILATE_W][c];
          }
        }
      }
    }
  }
  launch_dependents();

  DYNAMIC_SHARED(memory);
  constexpr int LINE = LANES * CHANNELS, TAPS = R * S;
  float* gathered = (float*)memory;
  FOR(r, R) FOR(s, S) store(gathered + (team * TAPS + r * S + s) * LINE + lane * CHANNELS, sums[r][s]);
  __syncthreads();
  for (int i = threadIdx.x; i < TAPS * LINE; i += LANES * TEAMS) {
    float total = 0;
    FOR(w, TEAMS) total += gathered[w * TAPS * LINE + i];
    const int tap = FLIPPED ? TAPS - 1 - i / LINE : i / LINE, c = first_channel + i % LINE;
    if (c < C) $partial[((i64)slice * TAPS + tap) * C + c] = total;
  }
}
