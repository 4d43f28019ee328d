// What the forward kernels share. The GROUP heads that read the same K and V are rows of one matrix, query by query.
// A block takes BM of those rows and one of SLICES shares of the keys: every SLICES-th tile of BN, so that the shares
// stay even at any length. With several slices it writes partial results, which merge.cu joins.
constexpr Count GROUP = $group;
constexpr int BM = $bm, BN = $bn, SLICES = $slices;

// What is taken from each score. A row that has seen no key yet keeps weights of 0, not NaN.
INLINE Sum offset_for(Sum top) { return top == -INFINITE ? 0 : top; }

struct Share {
  Count tile, slice, first_head, batch;
  INLINE Share(u32 block) {
    const u32 TILES = $tiles, GROUPS = HEADS / GROUP;
    tile = TILES - 1 - block % TILES;  // under a mask the last rows take longest
    slice = block / TILES % SLICES;
    first_head = block / TILES / SLICES % GROUPS * GROUP, batch = block / TILES / SLICES / GROUPS;
  }
  // The number of the sequence. For packed queries it reads memory, and `tile` then counts within that sequence.
  template <class Offset> INLINE Count find_sequence(Offset offset) {
    return PACKED_QUERIES ? span_of_tile<GROUP, BM>(tile, QUERY_ROWS, offset) : batch;
  }
  INLINE Count head(int row) const { return first_head + (tile * BM + row) % GROUP; }
  INLINE Count query(int row) const { return (tile * BM + row) / GROUP; }
};
