// A depthwise convolution with a 1x1 convolution before it (it EXPANDS), after it (it PROJECTS), or both.
//
// A block takes a tile of TALL by ACROSS results of one image, and goes over the depthwise channels, CHUNK at a time:
//   1. The tensor cores expand the pixels under the tile into `hidden`, where the padding is 0.
//   2. The CUDA cores filter `hidden` into `filtered`. A thread takes WIDTH channels of BAND by WIDE results.
//   3. The tensor cores add what `filtered` gives to the tile's projection, which stays in registers.
// Phase 3 shares a stretch between barriers with the next chunk's phase 1, and the weights of both arrive during phase 2.
#include "fragments.cuh"

$slides
typedef $type T;
constexpr bool EXPANDS = $expands, PROJECTS = $projects;
constexpr int C_IN = $channels_in, CHANNELS = $channels, C_OUT = $channels_out, TAPS = Rows::TAPS * Columns::TAPS;
constexpr int THREADS = $threads, WARPS = THREADS / 32, CHUNK = $chunk, CHUNKS = (CHANNELS - 1) / CHUNK + 1;
constexpr int OWN_CHUNKS = $own_chunks, SHARES = (CHUNKS - 1) / OWN_CHUNKS + 1;  // blocks share them only if none PROJECTS
constexpr int WIDTH = $width, WIDE = $wide, BAND = $band, STRIPS = $strips, BANDS = $bands, LANES = CHUNK / WIDTH;
constexpr int TALL = BANDS * BAND, ACROSS = STRIPS * WIDE, BAND_SPAN = $band_span, SPAN = $span;
// The patch lies under the tile. The window is as much of the image as any patch holds.
constexpr int PATCH_ROWS = $patch_rows, PATCH_COLUMNS = $patch_columns, PATCH = PATCH_ROWS * PATCH_COLUMNS;
constexpr int WINDOW_ROWS = $window_rows, WINDOW_COLUMNS = $window_columns, WINDOW = WINDOW_ROWS * WINDOW_COLUMNS;

// The warps share out the slabs of 16 pixels of a product, and its octets of channels, ABREAST warps to a slab.
template <int PIXELS, int ABREAST_, int OCTETS_> struct WarpTiles {
  static constexpr int ABREAST = ABREAST_, OCTETS = OCTETS_, PAIRS = (OCTETS + 1) / 2, DOWN = WARPS / ABREAST;
  static constexpr int ALL_SLABS = (PIXELS + 15) / 16, SLABS = (ALL_SLABS - 1) / DOWN + 1;
  int warp;
  INLINE int first_channel() const { return warp % ABREAST * OCTETS * 8; }
  INLINE int first_pixel(int slab) const { return (slab * DOWN + warp / ABREAST) * 16; }
  INLINE bool has(int slab) const { return (slab + 1) * DOWN <= ALL_SLABS || first_pixel(slab) < PIXELS; }
  template <int PITCH> INLINE void read_pixels(u32 (&to)[4], const T (*pixels)[PITCH], int slab, int step) const {
    ldmatrix(to, &pixels[first_pixel(slab) + threadIdx.x % 16][16 * step + threadIdx.x % 32 / 16 * 8]);
  }
  template <int PITCH> INLINE void read_weights(u32 (&to)[PAIRS][4], const T (*weights)[PITCH], int step) const {
    const int lane = threadIdx.x % 32;
    FOR(pair, PAIRS) ldmatrix(to[pair], &weights[first_channel() + 16 * pair + lane / 16 * 8 + lane % 8][16 * step + (lane & 8)]);
  }
  static INLINE void multiply(float (&sums)[OCTETS][4], const u32 (&pixels)[4], const u32 (&weights)[PAIRS][4]) {
    FOR(n, OCTETS) mma_sync<T>(sums[n], pixels, {weights[n / 2][n % 2 * 2], weights[n / 2][n % 2 * 2 + 1]});
  }
};
typedef WarpTiles<WINDOW, $expanding> Expansion;
typedef WarpTiles<TALL * ACROSS, $projecting> Projection;

// Rows have 8 elements to spare, which keeps those of an `ldmatrix` in different banks.
constexpr int STEPS = (C_IN + 15) / 16, X_PITCH = 16 * STEPS + 8, PITCH = CHUNK + 8;
constexpr int PROJECTING_ROWS = (Projection::ABREAST * Projection::OCTETS + 1) * 8;
struct alignas(16) Shared {
  T x[EXPANDS ? 16 * Expansion::ALL_SLABS : 1][X_PITCH], expanding[EXPANDS ? CHUNK : 1][X_PITCH];
  T hidden[PATCH + 1][PITCH];  // the last row takes the window's pixels that lie outside the patch
  T filtered[PROJECTS ? 16 * Projection::ALL_SLABS : 1][PITCH], projecting[PROJECTS ? PROJECTING_ROWS : 1][PITCH];
  float filters[TAPS][CHUNK + 4];
};
static_assert(sizeof(Shared) == $room);

// Starts to copy ROWS rows of COLUMNS elements. `from(row, column, real)` gives an address, unless it is not `real`.
// Those elements are zeros, and `any` is then the address that is not read.
template <int ROWS, int COLUMNS, int TO_PITCH, class From> INLINE void stage(T (*to)[TO_PITCH], const T* any, From from) {
  constexpr u32 PIECES = COLUMNS > 8 ? COLUMNS / 8 : 1;
  _Pragma("unroll 4") for (u32 first = 0; first < ROWS * PIECES; first += THREADS) {
    const u32 piece = first + threadIdx.x;
    if (ROWS * PIECES % THREADS && piece >= ROWS * PIECES) break;
    bool real;
    const T* const source = from(piece / PIECES, piece % PIECES * 8, real);
    cp_async(&to[piece / PIECES][piece % PIECES * 8], real ? source : any, real);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, $resident) $entry($parameters) {
  DYNAMIC_SHARED(memory);
  Shared& shared = *(Shared*)memory;
  const i64 X_IMAGE = $x_image, X_ROW = $x_row, X_COLUMN = $x_column;
  const u32 TILES_ACROSS = (Columns::results() - 1) / ACROSS + 1, TILES_DOWN = (Rows::results() - 1) / TALL + 1;
  const u32 tile = blockIdx.x / SHARES, tile_column = tile % TILES_ACROSS, tile_row = tile / TILES_ACROSS % TILES_DOWN;
  const Index image = tile / (TILES_ACROSS * TILES_DOWN);
  const int first_chunk = blockIdx.x % SHARES * OWN_CHUNKS, end_chunk = min(first_chunk + OWN_CHUNKS, CHUNKS);
  const int top = Rows::start(tile_row * TALL), left = Columns::start(tile_column * ACROSS);
  const int window_top = max(0, min(top, Rows::elements() - WINDOW_ROWS)), window_left = max(0, min(left, Columns::elements() - WINDOW_COLUMNS));
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const u32 vector = threadIdx.x % LANES, strip = threadIdx.x / LANES % STRIPS, band = threadIdx.x / (LANES * STRIPS);
  const Expansion expansion{warp};
  const Projection projection{warp};
  const T* const pixels = $image + (i64)image * X_IMAGE;

  const auto stage_expanding = [&](int chunk) {
    stage<CHUNK, 16 * STEPS>(shared.expanding, pixels, [&](u32 row, u32 k, bool& real) {
      const u32 filter = chunk * CHUNK + row;
      real = filter < CHANNELS && k < C_IN;
      return $expanding_at;
    });
  };
  const auto stage_projecting = [&](int chunk) {
    stage<PROJECTING_ROWS - 8, CHUNK>(shared.projecting, pixels, [&](u32 filter, u32 column, bool& real) {
      const u32 k = chunk * CHUNK + column;
      real = filter < C_OUT && k < CHANNELS;
      return $projecting_at;
    });
  };
  const auto stage_hidden = [&](int chunk) {
    stage<PATCH, CHUNK>(shared.hidden, pixels, [&](u32 pixel, u32 within, bool& real) {
      const int row = top + pixel / PATCH_COLUMNS, column = left + pixel % PATCH_COLUMNS, channel = chunk * CHUNK + within;
      real = (u32)row < Rows::elements() && (u32)column < Columns::elements() && channel < CHANNELS;
      return pixels + (row * X_ROW + column * X_COLUMN + channel);
    });
  };
  float projected[Projection::SLABS][Projection::OCTETS][4] = {};
  const auto project = [&] {
    FOR(step, CHUNK / 16) {
      u32 a[4], b[Projection::PAIRS][4];
      projection.read_weights(b, shared.projecting, step);
      FOR(slab, Projection::SLABS) if (projection.has(slab)) {
        projection.read_pixels(a, shared.filtered, slab, step);
        Projection::multiply(projected[slab], a, b);
      }
    }
  };

  u32 targets[Expansion::SLABS][2];  // where in `hidden` this thread's pixels of the window go
  if constexpr (EXPANDS) {
    FOR(slab, Expansion::SLABS) FOR(half, 2) {
      const u32 pixel = expansion.first_pixel(slab) + 8 * half + lane / 4;
      const u32 row = window_top - top + pixel / WINDOW_COLUMNS, column = window_left - left + pixel % WINDOW_COLUMNS;
      const bool is_in_patch = pixel < WINDOW && row < PATCH_ROWS && column < PATCH_COLUMNS;
      targets[slab][half] = (is_in_patch ? row * PATCH_COLUMNS + column : PATCH) * PITCH + expansion.first_channel() + lane % 4 * 2;
    }
    if (top < 0 || left < 0 || top + PATCH_ROWS > Rows::elements() || left + PATCH_COLUMNS > Columns::elements())
      for (u32 i = threadIdx.x; i < PATCH * PITCH / 8; i += THREADS) ((Pack<T, 8>*)shared.hidden)[i] = {};
  }
  grid_dependency_wait();
  launch_dependents();
  if constexpr (EXPANDS) {
    stage<WINDOW, 16 * STEPS>(shared.x, pixels, [&](u32 pixel, u32 k, bool& real) {
      real = k < C_IN;
      return pixels + ((window_top + pixel / WINDOW_COLUMNS) * X_ROW + (window_left + pixel % WINDOW_COLUMNS) * X_COLUMN + k);
    });
    stage_expanding(first_chunk);
  }

  _Pragma("unroll 1") for (int chunk = first_chunk; chunk < end_chunk; ++chunk) {
    if constexpr (!EXPANDS) stage_hidden(chunk);
    cp_async_commit();
    FilterCopy<THREADS, CHUNK, TAPS> copy;
    copy.read([&](u32 within, u32 tap) {
      const u32 channel = CHANNELS % CHUNK ? min(chunk * CHUNK + within, CHANNELS - 1u) : chunk * CHUNK + within;
      return $filter_at;
    });
    $fetch_for_chunk
    if (EXPANDS && chunk == first_chunk) cp_async_wait<0>(), __syncthreads();
    if (PROJECTS && chunk > first_chunk) project();
    if constexpr (EXPANDS) {
      u32 b[EXPANDS ? STEPS : 1][Expansion::PAIRS][4];
      FOR(step, STEPS) expansion.read_weights(b[step], shared.expanding, step);
      FOR(slab, Expansion::SLABS) if (expansion.has(slab)) {
        float sums[Expansion::OCTETS][4] = {};
        FOR(step, STEPS) {
          u32 a[4];
          expansion.read_pixels(a, shared.x, slab, step);
          Expansion::multiply(sums, a, b[step]);
        }
        FOR(half, 2) {
          float results[Expansion::OCTETS][2];
          $after_expanding
          FOR(n, Expansion::OCTETS) store((T*)shared.hidden + targets[slab][half] + 8 * n, results[n]);
        }
      }
    }
    copy.write([&](u32 within, u32 tap) { return &shared.filters[tap][within]; });
    if constexpr (!EXPANDS) cp_async_wait<0>();
    __syncthreads();

    if (EXPANDS && chunk + 1 < end_chunk) stage_expanding(chunk + 1);
    if constexpr (PROJECTS) stage_projecting(chunk);
    cp_async_commit();
    const auto filtered_at = [&](int row, int column) {
      return &shared.filtered[(band * BAND + row) * ACROSS + strip * WIDE + column][vector * WIDTH];
    };
    const bool has_pixels = THREADS == LANES * STRIPS * BANDS || band < BANDS;
    if (CHANNELS % CHUNK && chunk * CHUNK + vector * WIDTH >= CHANNELS) {
      if (PROJECTS && has_pixels) FOR(row, BAND) FOR(column, WIDE) *(Pack<T, WIDTH>*)filtered_at(row, column) = {};
    } else if (has_pixels) {
      Pack<float, WIDTH> weights[TAPS];
      FOR(tap, TAPS) weights[tap] = load<WIDTH>(&shared.filters[tap][vector * WIDTH]);
      const T* const corner = &shared.hidden[band * BAND * Rows::DOWN * PATCH_COLUMNS + strip * WIDE * Columns::DOWN][vector * WIDTH];
      float sums[BAND][WIDE][WIDTH] = {};
      FOR(i, BAND_SPAN) {
        Pack<T, WIDTH> seen[SPAN];
        FOR(j, SPAN) seen[j] = load<WIDTH>(corner + (i * PATCH_COLUMNS + j) * PITCH);
        FOR(r, Rows::TAPS) {
          const int row = Rows::result(i, r);
          if (!Rows::meet(i, r) || row < 0 || row >= BAND) continue;
          FOR(s, Columns::TAPS) FOR(column, WIDE) FOR(e, WIDTH)
            sums[row][column][e] += seen[Columns::seen(column, s)][e] * weights[r * Columns::TAPS + s][e];
          if (r < Rows::TAPS - 1) continue;
          float results[WIDE][WIDTH];
          $after_filtering
          if constexpr (PROJECTS) FOR(column, WIDE) store(filtered_at(row, column), results[column]);
        }
      }
    }
    cp_async_wait<0>();
    __syncthreads();
  }

  if constexpr (PROJECTS) {
    $fetch_for_projection
    project();
    $after_projecting
  }
}
