// What the attention kernels share. The GROUP heads that read the same K and V are rows of one matrix, query by query.
// A block takes BM of those rows and one of SLICES shares of the keys: every SLICES-th tile of BN, so that the shares
// stay even at any length. With several slices it writes partial results, which merge.cu joins.
typedef $sum_type Sum;
typedef $count_type Count;
constexpr Count QUERIES = $queries, KEYS = $keys, HEADS = $heads, GROUP = $group, ROWS = QUERIES * GROUP;
constexpr int D = $d, DV = $dv, BM = $bm, BN = $bn, SLICES = $slices;
constexpr bool MASKED = $masked, BOTTOM_RIGHT = $bottom_right;

INLINE Count clamped(Count value, Count most) { return value < 0 ? 0 : value > most ? most : value; }
// What is taken from each score. A row that has seen no key yet keeps weights of 0, not NaN.
INLINE Sum offset_for(Sum top) { return top == -INFINITE ? 0 : top; }

struct Share {
  Count first_row, slice, first_key, first_head, batch, queries, keys;
  INLINE Share(u32 block) {
    constexpr u32 TILES = (ROWS + BM - 1) / BM, GROUPS = HEADS / GROUP;
    first_row = (Count)(TILES - 1 - block % TILES) * BM;  // under a mask the last rows take longest
    slice = block / TILES % SLICES, first_key = slice * BN;
    first_head = block / TILES / SLICES % GROUPS * GROUP, batch = block / TILES / SLICES / GROUPS;
  }
  INLINE void limit(Count query_length, Count key_length) {
    queries = clamped(query_length, QUERIES), keys = clamped(key_length, KEYS);
  }
  INLINE Count head(int row) const { return first_head + (first_row + row) % GROUP; }
  INLINE Count query(int row) const { return (first_row + row) / GROUP; }
  // How many keys a query sees.
  INLINE Count seen(Count query) const {
    if (query >= queries) return 0;
    return MASKED ? clamped(query + 1 + $right_bound + (BOTTOM_RIGHT ? keys - queries : 0), keys) : keys;
  }
  INLINE Count seen_by_any() const { return query(0) < queries ? seen(min(query(BM - 1), queries - 1)) : 0; }
};
