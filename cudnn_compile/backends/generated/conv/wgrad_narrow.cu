// The weight gradient of a convolution with few input channels, on the tensor cores.
//
// Too few channels leave a per-tap matrix product almost empty, so here every (row, column, channel) of the filter is
// one column of a single product. A block stages TALL by WIDE pixels of DY and the patch of X under them, gathers the
// patch into fragments, and at the end writes one slice of partial sums.
$geometry
constexpr int TALL = $tall, WIDE = $wide, WARPS = $warps, THREADS = 32 * WARPS, SLICES = $slices;
constexpr int FILTERS = $filters;  // of the K, how many a block takes: a multiple of 16
constexpr int TAPS = R * S * C, EACH = (TAPS + 8 * WARPS - 1) / (8 * WARPS);  // fragments of eight taps a warp
constexpr int GROUPS = (K + FILTERS - 1) / FILTERS;
constexpr int PATCH_ROWS = $patch_rows, PITCH = $pitch, DY_PITCH = FILTERS + 8;
constexpr int PATCH = TALL * WIDE * DY_PITCH, STAGE = PATCH + PATCH_ROWS * PITCH;
// With PACKED, rows of X are dense and aligned. They are copied 16 bytes at a time, starting SHIFT elements early.
constexpr bool PACKED = $packed;
constexpr int SHIFT = $shift;

extern "C" __global__ void __launch_bounds__(THREADS, $blocks_per_sm) $entry($parameters) {
  DYNAMIC_SHARED(memory);
  const u16 *x = (const u16*)$x, *dy = (const u16*)$dy;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int STRIPS = (Q + WIDE - 1) / WIDE, BANDS = (P + TALL - 1) / TALL;
  const int ITEMS = IMAGES * BANDS * STRIPS, slice = blockIdx.x / GROUPS, first_filter = blockIdx.x % GROUPS * FILTERS;
  constexpr int PIXEL = STRIDE_W * C;  // elements of the patch between neighbouring pixels of DY
  int taps[EACH];
  FOR(t, EACH) {
    const int wanted = (warp * EACH + t) * 8 + lane / 4, tap = wanted < TAPS ? wanted : 0;
    taps[t] = tap / (S * C) * DILATE_H * PITCH + tap / C % S * DILATE_W * C + tap % C + SHIFT + lane % 4 * 2 * PIXEL;
  }
  float sums[FILTERS / 16][EACH][4] = {};

  const auto fetch = [&](int item, int side) {
    u16 *const pixels = (u16*)memory + side * STAGE, *const patch = pixels + PATCH;
    const int first_q = item % STRIPS * WIDE, first_p = item / STRIPS % BANDS * TALL, image = item / (STRIPS * BANDS);
    const int first_h = first_p * STRIDE_H - PAD_H, first_w = first_q * STRIDE_W - PAD_W;
    _Pragma("unroll 4") for (int i = threadIdx.x; i < TALL * WIDE * FILTERS / 8; i += THREADS) {
      const int pixel = i / (FILTERS / 8), filter = i % (FILTERS / 8) * 8;
      const int p = first_p + pixel / WIDE, q = first_q + pixel % WIDE;
      const bool real = p < P && q < Q && first_filter + filter < K;
      const Index at = (Index)image * DY_IMAGE + (Index)p * DY_ROW + (Index)q * DY_COLUMN + first_filter + filter;
      cp_async(pixels + pixel * DY_PITCH + filter, dy + (real ? at : 0), real);
    }
    constexpr int RUN = PACKED ? 8 : 1;
    _Pragma("unroll 4") for (int i = threadIdx.x * RUN; i < PATCH_ROWS * PITCH; i += THREADS * RUN) {
      const int h = first_h + i / PITCH, along = first_w * C - SHIFT + i % PITCH;
      const bool real = (u32)h < H && (u32)along < W * C;
      const Index line = (Index)image * X_IMAGE + (Index)h * X_ROW;
      if constexpr (PACKED) cp_async(patch + i, x + (real ? line + along : 0), real);
      else patch[i] = real ? x[line + (Index)(along / C) * X_COLUMN + (Index)(along % C) * X_CHANNEL] : 0;
    }
    cp_async_commit();
  };
  grid_dependency_wait();
  if (!$may_idle || slice < ITEMS) fetch(slice, 0);  // with few images, a slice may be all zeros

  for (int item = slice, side = 0; item < ITEMS; item += SLICES, side ^= 1) {
    const int first_q = item % STRIPS * WIDE, first_p = item / STRIPS % BANDS * TALL;
    const u16 *const pixels = (u16*)memory + side * STAGE, *const patch = pixels + PATCH;
    cp_async_wait<0>();
    __syncthreads();
    if (item + SLICES < ITEMS) fetch(item + SLICES, side ^ 1);
    _Pragma("unroll 1") for (int row = 0; row < TALL && first_p + row < P; ++row) {
      FOR(step, WIDE / 16) {
        const u16* corner = patch + row * STRIDE_H * PITCH + step * 16 * PIXEL;
        u32 a[FILTERS / 16][4];
        FOR(f, FILTERS / 16)
          ldmatrix_trans(a[f], pixels + (row * WIDE + step * 16 + lane / 16 * 8 + lane % 8) * DY_PITCH + f * 16 + (lane & 8));
        FOR(t, EACH) {
          u32 b[2];
          FOR(half, 2) {
            const u16* at = corner + taps[t] + half * 8 * PIXEL;
            b[half] = at[0] | (u32)at[PIXEL] << 16;
            // Past DY's last column its zeros must not meet an infinity of X.
            const int left = Q - (first_q + step * 16 + half * 8 + lane % 4 * 2);
            if (Q % WIDE) b[half] &= left > 1 ? ~0u : left > 0 ? 0xffffu : 0;
          }
          FOR(f, FILTERS / 16) mma_$type(sums[f][t], a[f], b);
        }
      }
    }
  }
  launch_dependents();

  FOR(f, FILTERS / 16) FOR(t, EACH) FOR(i, 4) {
    const int filter = first_filter + f * 16 + i / 2 * 8 + lane / 4, tap = (warp * EACH + t) * 8 + lane % 4 * 2 + i % 2;
    const int placed = FLIPPED ? (R * S - 1 - tap / C) * C + tap % C : tap;
    if (filter < K && tap < TAPS) $partial[((i64)slice * TAPS + placed) * K + filter] = sums[f][t][i];
  }
}
