// The weight gradient of a 16-bit depthwise convolution in channels-last layout, on the tensor cores.
//
// For one channel, take a row of X (16 columns) and a row of DY (8 columns), and multiply every column by every column,
// summed over 16 images: that is one instruction. A row of the filter is then the sums along the diagonals of the
// result. A block takes 32 channels of 16 images, walks down a strip of them, and writes one slice of partial sums.
$geometry
constexpr int WIDE = $wide, TALL = $tall, STAGES = $stages, THREADS = 256, EACH = 4;  // channels of a warp
constexpr int SPAN = (WIDE - 1) * STRIDE_W + (S - 1) * DILATE_W + 1;
constexpr int GROUPS = (C + 31) / 32;
// A stage holds STRIDE_H rows of X and one of DY, as [column][image][channel].
constexpr int IMAGE_BYTES = 64, COLUMN_BYTES = 16 * IMAGE_BYTES, STAGE_BYTES = (STRIDE_H * SPAN + WIDE) * COLUMN_BYTES;

// Where a pixel's eight channels from `8 * octet` on lie within a row. The octets are permuted against bank conflicts.
INLINE int place(int column, int image, int octet) {
  return column * COLUMN_BYTES + image * IMAGE_BYTES + (octet ^ (image >> 1 & 1) ^ (column & 1) << 1) * 16;
}

// One column's values in this lane's four images, for a warp's channels.
struct Column {
  Pack<u32, 2> images[4];
  INLINE void read(const u8* from) { FOR(i, 4) images[i] = load<2>((const u32*)(from + 4 * i * IMAGE_BYTES)); }
  // Two registers of a fragment, for each channel.
  INLINE void separate(u32 (&to)[EACH][2]) const {
    FOR(c, EACH) FOR(half, 2)
      to[c][half] = __byte_perm(images[2 * half].items[c / 2], images[2 * half + 1].items[c / 2], c % 2 ? 0x7632 : 0x5410);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, $blocks_per_sm) $entry($parameters) {
  DYNAMIC_SHARED(memory);
  const int STRIPS = (Q + WIDE - 1) / WIDE, BANDS = (P + TALL - 1) / TALL;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, slice = blockIdx.x / GROUPS;
  const int first_channel = blockIdx.x % GROUPS * 32, first_q = slice % STRIPS * WIDE, first_p = slice / STRIPS % BANDS * TALL;
  const int first_w = first_q * STRIDE_W - PAD_W, first_h = first_p * STRIDE_H - PAD_H;
  const int rows = P - first_p < TALL ? P - first_p : TALL, steps = rows + WINDOW - 1;
  const auto real_x = [&](int step, int phase) { return (u32)(first_h + step * STRIDE_H + phase) < H; };

  const int image = slice / (STRIPS * BANDS) * 16 + threadIdx.x / 4 % 16, channel = first_channel + threadIdx.x % 4 * 8;
  const bool real = image < IMAGES && channel < C;
  u8* const own = memory + place(threadIdx.x / 64, threadIdx.x / 4 % 16, threadIdx.x % 4);
  const auto fetch = [&](int step) {
    u8* to = own + step % STAGES * STAGE_BYTES;
    FOR(phase, STRIDE_H) if (step < steps && real_x(step, phase)) FOR(i, (SPAN + 3) / 4) {
      const int j = threadIdx.x / 64 + 4 * i, h = first_h + step * STRIDE_H + phase, w = first_w + j;
      const bool inside = real && (u32)w < W;
      const Index at = (Index)image * X_IMAGE + (Index)h * X_ROW + (Index)w * X_COLUMN + channel;
      if (j < SPAN) cp_async(to + (phase * SPAN + 4 * i) * COLUMN_BYTES, $x + (inside ? at : 0), inside);
    }
    if (step < rows) FOR(i, (WIDE + 3) / 4) {
      const int j = threadIdx.x / 64 + 4 * i;
      const bool inside = real && first_q + j < Q;
      const Index at = (Index)image * DY_IMAGE + (Index)(first_p + step) * DY_ROW + (Index)(first_q + j) * DY_COLUMN + channel;
      if (j < WIDE) cp_async(to + (STRIDE_H * SPAN + 4 * i) * COLUMN_BYTES, $dy + (inside ? at : 0), inside);
    }
    cp_async_commit();
  };
  launch_dependents();
  grid_dependency_wait();
  _Pragma("unroll 1") for (int step = 0; step < STAGES - 1; ++step) fetch(step);

  // Columns past the span repeat the last: they feed rows and columns of the result that nobody reads.
  const auto column = [&](int j, int count) { return place(j < count ? j : count - 1, lane % 4, warp / 2) + warp % 2 * 2 * EACH; };
  float sums[R][EACH][4] = {};
  u32 window[WINDOW][EACH][2] = {}, line[STRIDE_H][2][EACH][2] = {};
  // The products lag one step behind the reads, so that the tensor cores and shared memory work at the same time.
  _Pragma("unroll 1") for (int base = 0; base <= steps; base += WINDOW) {
    FOR(turn, WINDOW) {
      const int step = base + turn;
      if (step > steps) break;
      cp_async_wait<STAGES - 2>();
      __syncthreads();
      const u8* stage = memory + step % STAGES * STAGE_BYTES;
      Column of_dy, of_x[STRIDE_H][2];
      of_dy.read(stage + STRIDE_H * SPAN * COLUMN_BYTES + column(lane / 4, WIDE));
      FOR(phase, STRIDE_H) FOR(half, 2)
        of_x[phase][half].read(stage + phase * SPAN * COLUMN_BYTES + column(lane / 4 + 8 * half, SPAN));
      FOR(r, R) {
        const int back = 1 + r * DILATE_H / STRIDE_H, phase = r * DILATE_H % STRIDE_H;
        const auto &left = line[phase][0], &right = line[phase][1];
        if (real_x(step - 1, phase) && (u32)(step - back) < (u32)rows) FOR(c, EACH)
          mma_$type(sums[r][c], {left[c][0], right[c][0], left[c][1], right[c][1]}, window[(turn + WINDOW - back) % WINDOW][c]);
      }
      fetch(step + STAGES - 1);
      of_dy.separate(window[turn]);
      FOR(phase, STRIDE_H) FOR(half, 2) of_x[phase][half].separate(line[phase][half]);
    }
  }

  constexpr int TAPS = R * S, PITCH = 33;
  float* const diagonals = (float*)memory;  // [tap][column of DY][channel]
  __syncthreads();
  FOR(i, 4) {
    const int j = lane % 4 * 2 + i % 2, apart = i / 2 * 8 + lane / 4 - j * STRIDE_W, s = apart / DILATE_W;
    if (j < WIDE && apart >= 0 && apart % DILATE_W == 0 && s < S)
      FOR(r, R) FOR(c, EACH) diagonals[((r * S + s) * WIDE + j) * PITCH + warp * EACH + c] = sums[r][c][i];
  }
  __syncthreads();
  for (int tap = warp; tap < TAPS; tap += THREADS / 32) {
    float total = 0;
    FOR(j, WIDE) if (first_q + j < Q) total += diagonals[(tap * WIDE + j) * PITCH + lane];
    if (first_channel + lane < C) $partial[((i64)slice * TAPS + (FLIPPED ? TAPS - 1 - tap : tap)) * C + first_channel + lane] = total;
  }
}
