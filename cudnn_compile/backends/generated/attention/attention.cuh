// What all the attention kernels share: where a sequence lies, which keys a query sees, and the dropout's stream.
#include "philox.cuh"

typedef $sum_type Sum;
typedef $count_type Count;
// These may be known only at run time.
#define BATCHES ((Count)$batches)
#define QUERIES ((Count)$queries)  // the most in a sequence
#define KEYS ((Count)$keys)
#define QUERY_ROWS ((Count)$query_rows)  // of all the sequences if they are packed, and otherwise of one
#define KEY_ROWS ((Count)$key_rows)
constexpr Count HEADS = $heads;
constexpr bool PACKED_QUERIES = $packed_queries, PACKED_KEYS = $packed_keys;
constexpr int D = $d, DV = $dv;
constexpr bool HAS_RIGHT_BOUND = $has_right_bound, HAS_LEFT_BOUND = $has_left_bound, BOTTOM_RIGHT = $bottom_right;
constexpr Count RIGHT_BOUND = $right_bound, LEFT_BOUND = $left_bound;
constexpr bool HAS_BIAS = $has_bias, HAS_SINK = $has_sink, ALIBI = $alibi, CAPPED = $capped, DRAWS = $draws;
constexpr bool MENDS = $mends;  // the results are cuDNN's draft, wherever that can be trusted
constexpr float LOWEST_TRUSTED_STATS = $lowest_trusted_stats;

template <class T> INLINE Count clamped(T value, Count most) { return value < 0 ? 0 : value > most ? most : value; }
INLINE float quick_exp(float x) { return quick_exp2(x * 1.44269504f); }

struct Range {
  Count begin, end;
  INLINE bool is_empty() const { return begin >= end; }
  INLINE bool has(Count index) const { return begin <= index && index < end; }
};

// A sequence's queries, or its keys. It owns some rows of each tensor, from `first` on, and uses the first of those.
struct Rows { Count first, owned, used; };

struct Sequence {
  Count batch;
  Rows queries = {0, QUERIES, 0}, keys = {0, KEYS, 0};
  // Query i lies on the diagonal with key i + shift.
  INLINE Count shift() const { return BOTTOM_RIGHT ? keys.used - queries.used : 0; }
  INLINE Range keys_seen_by(Count query) const {
    if (query >= queries.used) return {0, 0};
    return {HAS_LEFT_BOUND ? clamped(query + 1 - LEFT_BOUND + shift(), keys.used) : 0,
            HAS_RIGHT_BOUND ? clamped(query + 1 + RIGHT_BOUND + shift(), keys.used) : keys.used};
  }
  INLINE Range queries_seeing(Count key) const {
    if (key >= keys.used) return {0, 0};
    return {HAS_RIGHT_BOUND ? clamped(key - RIGHT_BOUND - shift(), queries.used) : 0,
            HAS_LEFT_BOUND ? clamped(key + LEFT_BOUND - shift(), queries.used) : queries.used};
  }
  // The keys that any query from `first` to `last` sees. They start at a multiple of 8, as the dropout's counters do.
  INLINE Range keys_seen_by(Count first, Count last) const {
    if (first >= queries.used) return {0, 0};
    return {keys_seen_by(first).begin / 8 * 8, keys_seen_by(min(last, queries.used - 1)).end};
  }
  INLINE Range queries_seeing(Count first, Count last) const {
    if (first >= keys.used) return {0, 0};
    return {queries_seeing(first).begin, queries_seeing(min(last, keys.used - 1)).end};
  }
};

// Packed rows fall into spans: number -1 before the first sequence, one for each sequence, and number BATCHES after
// the last. The outer two use none of their rows, which therefore get zeros.
template <class Offset> INLINE Count span_start(Count span, Count total, Offset offset) {
  return span < 0 ? 0 : span > BATCHES ? total : clamped(offset(span), total);
}

// With FOLD rows of a tile for each packed row, span s starts at tile `span_start(s) * FOLD / TILE + s + 1`, which
// leaves room for its last, partial tile. This gives the span of a tile, and makes `tile` count from that span's first.
template <Count FOLD, int TILE, class Offset> INLINE Count span_of_tile(Count& tile, Count total, Offset offset) {
  Count low = -1, high = BATCHES, first_tile = 0;
  while (low < high) {
    const Count middle = (low + high + 1) / 2, start = span_start(middle, total, offset) * FOLD / TILE + middle + 1;
    if (start <= tile) low = middle, first_tile = start;
    else high = middle - 1;
  }
  tile -= first_tile;
  return low;
}

template <bool IS_PACKED, bool HAS_OFFSETS, class Offset>
INLINE Rows rows_of(Count span, bool is_sequence, Count longest, Count total, Offset offset, Count length) {
  Rows rows = {0, longest, 0};
  Count most = longest;
  if constexpr (IS_PACKED) {
    rows.first = span_start(span, total, offset);
    rows.owned = clamped(span_start(span + 1, total, offset) - rows.first, total);
    most = min(rows.owned, most);
  } else if (HAS_OFFSETS && is_sequence) {
    const i64 start = offset(span), stop = offset(span + 1);
    most = stop > start ? (Count)min((u64)stop - (u64)start, (u64)most) : 0;
  }
  if (is_sequence) rows.used = clamped(length, most);
  return rows;
}

INLINE Sum alibi_slope(Count head) {
  constexpr Count SERIES = $alibi_series;  // the largest power of two of the heads
  return exp2((Sum)-8 / SERIES * (head < SERIES ? head + 1 : head - SERIES + (Sum)0.5));
}

struct Score { Sum value, derivative; };  // the derivative is by the product of a query and a key

// The inputs of one element.
struct Scalars {
  Sum scale, dropout_scale, value_scale, weight_scale;
  u64 seed, offset;
  // Bit i tells whether dropout keeps the weight at the row-major position `first` + i. Either COUNT is 1, or it and
  // the first key are multiples of 8.
  template <int COUNT> INLINE u32 kept(u64 first) const {
    constexpr int COUNTERS = COUNT == 1 ? 1 : COUNT / 8 + !$has_keys_in_eights;
    u64 bits = 0;
    FOR(i, COUNTERS) bits |= (u64)below_threshold(seed, offset, first + 8 * i, ${threshold}ull) << 8 * i;
    return (u32)(bits >> first % 8 & (1ull << COUNT) - 1);
  }
};
INLINE u64 score_position(Count batch, Count head, Count query, Count key) {
  return (((u64)batch * HEADS + head) * QUERIES + query) * KEYS + key;
}

// Whether dropout keeps each of a warp's 16 queries by SPAN keys, for a thread's elements of the accumulators.
template <int SPAN, bool DROPS = DRAWS> struct KeptByQuery {
  u32 words[2][2];
  // Each lane draws half a row. `position` is that of the first key, in row `lane % 16`.
  INLINE KeptByQuery(const Scalars& scalars, u64 position) {
    if constexpr (DROPS) {
      const int lane = threadIdx.x % 32;
      const u32 drawn = scalars.kept<SPAN / 2>(position + lane / 16 * (SPAN / 2));
      FOR(h, 2) FOR(half, 2) words[h][half] = __shfl_sync(~0u, drawn, lane / 4 + 8 * h + 16 * half) >> lane % 4 * 2;
    }
  }
  INLINE bool at(int h, int n, int e) const {
    return !DROPS || words[h][n / (SPAN / 16)] >> (n % (SPAN / 16) * 8 + e) & 1;
  }
};

// Calls `visit(row, column)` for this thread's share of a tile's pieces, which are STEP elements long.
template <int THREADS, int ROWS, int WIDTH, int STEP, class Visit> INLINE void each_piece(Visit visit) {
  constexpr int PIECES = (WIDTH + STEP - 1) / STEP;
  FOR(i, (ROWS * PIECES + THREADS - 1) / THREADS) {
    const int piece = i * THREADS + threadIdx.x;
    if (ROWS * PIECES % THREADS == 0 || piece < ROWS * PIECES) visit(piece / PIECES, piece % PIECES * STEP);
  }
}

// Calls `write(row, column, read(row, column))` for each piece of a tile, with several reads in flight at a time.
template <int THREADS, int ROWS, int WIDTH, int STEP, class Read, class Write>
INLINE void copy_tile(Read read, Write write) {
  constexpr int PIECES = (WIDTH + STEP - 1) / STEP, OWN = (ROWS * PIECES + THREADS - 1) / THREADS;
  constexpr int BATCH = OWN < 16 ? OWN : 16;
  _Pragma("unroll 1") for (int first = threadIdx.x; first < ROWS * PIECES; first += BATCH * THREADS) {
    decltype(read(0, 0)) held[BATCH];
    FOR(i, BATCH) {
      const int piece = min(first + i * THREADS, ROWS * PIECES - 1);
      held[i] = read(piece / PIECES, piece % PIECES * STEP);
    }
    FOR(i, BATCH) {
      const int piece = first + i * THREADS;
      if (piece < ROWS * PIECES) write(piece / PIECES, piece % PIECES * STEP, held[i]);
    }
  }
}

// Whether this thread's share of a tile is finite, wherever `counts(row, column)`.
template <int THREADS, int ROWS, int WIDTH, class Address, class Counts>
INLINE bool is_finite_tile(Address address, Counts counts) {
  typedef decltype(load<8>(address(0, 0))) Piece;
  const auto read = [&](int row, int column) { return counts(row, column) ? load<8>(address(row, column)) : Piece{}; };
  float zero = 0;
  copy_tile<THREADS, ROWS, WIDTH, 8>(read, [&](int, int, const Piece& piece) { FOR(e, 8) zero += 0 * piece[e]; });
  return zero == 0;
}

// Whether the condition holds in any thread of the block. A kernel calls it once.
INLINE bool in_any_thread(bool condition) {
  __shared__ bool found;
  if (threadIdx.x == 0) found = false;
  __syncthreads();
  if (condition) found = true;
  __syncthreads();
  return found;
}
