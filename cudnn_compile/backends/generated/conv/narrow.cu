// A 16-bit convolution with few channels a group, on the tensor cores.
//
// A block keeps the weights of FILTERS filters of each of GROUPS groups, and goes over tiles of TALL by WIDE pixels. For
// each it stages the patch of the image under the tile, with each group's channels padded to whole quads. Every (tap,
// channel) is then one term of a single product, and a thread loads a quad of terms at a time: that permutes the terms,
// but in the weights alike. Only zeros meet the padding, so a NaN reaches no result but its own.
$geometry
typedef $type T;
typedef Pack<T, 4> Quad;
constexpr int THREADS = $threads, WARPS = THREADS / 32, TALL = $tall, WIDE = $wide, SLABS = $slabs;  // of 16 pixels a warp
constexpr int GROUPS = $groups, FILTERS = $filters, OCTETS = (FILTERS + 7) / 8, CHANNELS = GROUPS * FILTERS;
constexpr int C_IN = $channels_in, C_OUT = $channels_out;  // of a group
constexpr int QUADS = (C_IN + 3) / 4, TERMS = R * S * QUADS, STEPS = (TERMS + 3) / 4;  // all in quads
constexpr int PATCH_ROWS = $patch_rows, PATCH_COLUMNS = $patch_columns, PITCH = $pitch;
constexpr int CHUNKS = (C_OUT + FILTERS - 1) / FILTERS, SHARES = $shares, WIDTH = $width, COUNT = $count;
// A slab's results pass through shared memory, to be finished in the order in which they are stored.
constexpr bool CHANNELS_LAST = $channels_last;
constexpr int PIXEL_STEP = $pixel_step, CHANNEL_STEP = $channel_step;

struct Shared {
  alignas(16) float results[WARPS][$slab_floats];
  alignas(16) Quad weights[STEPS][GROUPS][OCTETS][32];
  alignas(16) Quad patch[PATCH_ROWS * PATCH_COLUMNS * PITCH];
};
static_assert(sizeof(Shared) <= $room);

extern "C" __global__ void __launch_bounds__(THREADS, $resident) $entry($parameters) {
  DYNAMIC_SHARED(memory);
  Shared& shared = *(Shared*)memory;
  const int STRIPS = (Q + WIDE - 1) / WIDE, BANDS = (P + TALL - 1) / TALL, TILES = IMAGES * BANDS * STRIPS;
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int first_group = blockIdx.x % SHARES / CHUNKS * GROUPS, first_filter = blockIdx.x % SHARES % CHUNKS * FILTERS;
  const Index first_channel = first_group * C_OUT + first_filter;
  const auto weight_at = [&](Index batch, Index filter, Index k) -> float { return $weight_at; };
  int corners[SLABS][2];
  FOR(slab, SLABS) FOR(half, 2) {
    const u32 pixel = min((warp * SLABS + slab) * 16 + half * 8 + lane / 4, TALL * WIDE - 1u);
    corners[slab][half] = (pixel / WIDE * STRIDE_H * PATCH_COLUMNS + pixel % WIDE * STRIDE_W) * PITCH;
  }
  // The next patch is asked for before a tile's epilogue: all of it by asynchronous copies, or its start into registers.
  constexpr int RUN = $packed ? 2 : 1, PIECES = GROUPS * QUADS / RUN, PIXELS = PATCH_ROWS * PATCH_COLUMNS;
  constexpr int TURNS = (PIXELS * PIECES + THREADS - 1) / THREADS, EARLY = RUN == 2 || TURNS < 8 ? TURNS : 8;
  u32 early[RUN == 2 ? 1 : EARLY][4];
  const auto piece = [&](int turn, int& pixel, int& quad) -> Quad& {
    const u32 i = min(turn * THREADS + (int)threadIdx.x, PIXELS * PIECES - 1);
    pixel = $taps_first ? i / PIECES : i % PIXELS, quad = ($taps_first ? i % PIECES : i / PIXELS) * RUN;
    return shared.patch[pixel * PITCH + quad];
  };
  const auto ask = [&](u32 tile, int turn, u32 (&bits)[4]) {
    int pixel, quad;
    Quad& to = piece(turn, pixel, quad);
    const u32 h = tile / STRIPS % BANDS * (TALL * STRIDE_H) - PAD_H + (u32)pixel / PATCH_COLUMNS;
    const u32 w = tile % STRIPS * (WIDE * STRIDE_W) - PAD_W + (u32)pixel % PATCH_COLUMNS;
    const Index image = tile / (STRIPS * BANDS), channel = (first_group + quad / QUADS) * C_IN + quad % QUADS * 4;
    const bool real = h < H && w < W;
    const T* from = $image + (real ? image * X_IMAGE + (Index)h * X_ROW + (Index)w * X_COLUMN + channel * X_CHANNEL : 0);
    if constexpr (RUN == 2) cp_async(&to, from, real);
    else FOR(e, 4) bits[e] = real && quad % QUADS * 4 + e < C_IN ? from[(Index)e * X_CHANNEL].bits : 0;
  };
  const auto put = [&](int turn, const u32 (&bits)[4]) {
    int pixel, quad;
    piece(turn, pixel, quad) = {{bits[0] | bits[1] << 16, bits[2] | bits[3] << 16}};
  };
  const auto ask_early = [&](u32 tile) {
    _Pragma("unroll 8") for (int turn = 0; turn < EARLY; ++turn) ask(tile, turn, early[RUN == 2 ? 0 : turn]);
    cp_async_commit();
  };
  grid_dependency_wait();
  ask_early(blockIdx.x / SHARES);
  _Pragma("unroll 8") for (u32 i = warp; i < STEPS * GROUPS * OCTETS; i += WARPS) {
    const u32 term = i / (GROUPS * OCTETS) * 4 + lane % 4, filter = first_filter + i % OCTETS * 8 + lane / 4;
    const u32 tap = $reversed ? R * S - 1 - term / QUADS : term / QUADS;
    float quad[4];
    FOR(e, 4) {
      const int channel = term % QUADS * 4 + e, k = $taps_first ? tap * C_IN + channel : channel * R * S + tap;
      quad[e] = term < TERMS && channel < C_IN && filter < C_OUT ? weight_at(first_group + i / OCTETS % GROUPS, filter, k) : 0;
    }
    shared.weights[i / (GROUPS * OCTETS)][i / OCTETS % GROUPS][i % OCTETS][lane].set(quad);
  }

  for (u32 tile = blockIdx.x / SHARES; tile < TILES; tile += $grid / SHARES) {
    const u32 first_q = tile % STRIPS * WIDE, first_p = tile / STRIPS % BANDS * TALL;
    const Index image = tile / (STRIPS * BANDS);
    if constexpr (RUN == 1) FOR(turn, EARLY) put(turn, early[turn]);
    _Pragma("unroll 8") for (int turn = EARLY; turn < TURNS; ++turn) {
      u32 bits[4];
      ask(tile, turn, bits);
      put(turn, bits);
    }
    cp_async_wait<0>();
    __syncthreads();

    float sums[SLABS][GROUPS][OCTETS][4] = {};
    _Pragma("unroll $unrolled") for (int step = 0; step < STEPS; ++step) {
      const u32 term = min(step * 4 + lane % 4, TERMS - 1u), tap = term / QUADS;
      const Quad* seen = shared.patch + (tap / S * DILATE_H * PATCH_COLUMNS + tap % S * DILATE_W) * PITCH + term % QUADS;
      // The compiler cannot tell that this is all ones, and so orders a fragment's registers once, not for each octet.
      const u32 real = step * 4 + lane % 4 < TERMS ? -blockDim.y : 0;
      FOR(g, GROUPS) {
        u32 a[SLABS][4];
        FOR(slab, SLABS) FOR(half, 2) {
          const Quad quad = seen[corners[slab][half] + g * QUADS];
          FOR(i, 2) a[slab][2 * i + half] = quad.words[i] & real;
        }
        FOR(octet, OCTETS) {
          const Quad b = shared.weights[step][g][octet][lane];
          FOR(slab, SLABS) mma_$type(sums[slab][g][octet], a[slab], b.words);
        }
      }
    }
    __syncthreads();
    if (tile + $grid / SHARES < TILES) ask_early(tile + $grid / SHARES);
    else launch_dependents();

    float* const own = shared.results[warp];
    FOR(slab, SLABS) {
      __syncwarp();
      FOR(g, GROUPS) FOR(octet, OCTETS) FOR(half, 2) {
        const int filter = octet * 8 + lane % 4 * 2;
        const float pair[2] = {sums[slab][g][octet][2 * half], sums[slab][g][octet][2 * half + 1]};
        float* const to = own + (half * 8 + lane / 4) * PIXEL_STEP + (g * FILTERS + filter) * CHANNEL_STEP;
        if constexpr (CHANNELS_LAST && FILTERS % 2 == 0) {
          if (filter < FILTERS) store(to, pair);
        } else FOR(e, 2) if (filter + e < FILTERS) to[e * CHANNEL_STEP] = pair[e];
      }
      __syncwarp();
      Pack<float, WIDTH> results[COUNT];
      Index rows[COUNT], columns[COUNT], channels[COUNT];
      bool live[COUNT];
      FOR(u, COUNT) {
        const u32 wanted = (u * 32 + lane) * WIDTH, i = wanted < 16 * CHANNELS ? wanted : 0;
        const u32 inside = CHANNELS_LAST ? i / CHANNELS : i % 16, channel = CHANNELS_LAST ? i % CHANNELS : i / 16;
        const u32 pixel = (warp * SLABS + slab) * 16 + inside, p = first_p + pixel / WIDE, q = first_q + pixel % WIDE;
        live[u] = wanted < 16 * CHANNELS && pixel < TALL * WIDE && (P % TALL == 0 || p < P) && (Q % WIDE == 0 || q < Q)
                  && (C_OUT % FILTERS == 0 || first_filter + channel < C_OUT);
        rows[u] = live[u] ? p : 0, columns[u] = live[u] ? q : 0, channels[u] = live[u] ? first_channel + channel : 0;
        results[u] = load<WIDTH>(own + inside * PIXEL_STEP + channel * CHANNEL_STEP);
      }
      $epilogue
    }
  }
}
