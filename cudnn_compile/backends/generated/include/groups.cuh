// Rows that are sorted into groups, one expert each. Whatever the offsets hold, the groups share out exactly the rows
// there are: the first starts at 0, and each later one at its offset, but not before the one before it or past the end.

// A row, a token or an expert as it is given, in range.
template <class Given> INLINE u32 clamped(Given given, u32 count) { return given < 0 ? 0 : given >= (i64)count ? count - 1 : given; }

struct Rows { u32 group, first, count; };

// A whole warp makes this and calls its functions. Each lane keeps track of EACH neighbouring groups.
// A group is cut into tiles of TILE_ROWS rows, which are numbered through all the groups. An empty one has none.
template <u32 GROUPS, u32 TILE_ROWS, class Offset> struct Groups {
  static constexpr u32 EACH = (GROUPS + 31) / 32;
  const u32 all_rows;
  Offset offset;
  u32 first_row = 0, first_tile, end_tile;  // of this lane's groups

  // Calls `visit(rows)` for each of this lane's groups. Those past the last are empty.
  template <class Visit> INLINE void each_own(Visit visit) const {
    u32 first = first_row;
    _Pragma("unroll 4") for (u32 i = 0; i < EACH; ++i) {
      const u32 group = threadIdx.x % 32 * EACH + i;
      const u32 end = max(first, group + 1 < GROUPS ? clamped(offset(group + 1), all_rows + 1) : all_rows);
      visit(Rows{group, first, end - first});
      first = end;
    }
  }

  // What `combine` makes of the values of the lanes before this one, or 0.
  template <class Combine> static INLINE u32 of_earlier_lanes(u32 value, Combine combine) {
    const u32 lane = threadIdx.x % 32;
    UNROLL for (u32 apart = 1; apart < 32; apart *= 2) {
      const u32 earlier = __shfl_sync(~0u, value, (lane - apart) % 32);
      if (lane >= apart) value = combine(value, earlier);
    }
    const u32 before = __shfl_sync(~0u, value, (lane - 1) % 32);
    return lane ? before : 0;
  }

  static INLINE u32 tiles_of(const Rows& rows) { return (rows.count + TILE_ROWS - 1) / TILE_ROWS; }
  static INLINE Rows from_lane(u32 lane, const Rows& rows) {
    return {__shfl_sync(~0u, rows.group, lane), __shfl_sync(~0u, rows.first, lane), __shfl_sync(~0u, rows.count, lane)};
  }

  INLINE Groups(u32 row_count, Offset given) : all_rows(row_count), offset(given) {
    u32 end = 0, tiles = 0;
    each_own([&](const Rows& rows) { end = rows.first + rows.count; });
    first_row = of_earlier_lanes(end, [](u32 a, u32 b) { return max(a, b); });
    each_own([&](const Rows& rows) { tiles += tiles_of(rows); });
    first_tile = of_earlier_lanes(tiles, [](u32 a, u32 b) { return a + b; });
    end_tile = first_tile + tiles;
  }

  INLINE Rows group(u32 number) const {
    Rows found = {};
    each_own([&](const Rows& rows) { if (rows.group == number) found = rows; });
    return from_lane(number / EACH, found);
  }

  // Past the last tile, there are no rows.
  INLINE Rows tile(u32 number) const {
    Rows found = {};
    u32 within = number - first_tile;  // it wraps around in the lanes that come later, and once the tile is passed
    each_own([&](const Rows& rows) {
      if (within < tiles_of(rows)) found = {rows.group, rows.first + within * TILE_ROWS, min(rows.count - within * TILE_ROWS, TILE_ROWS)};
      within -= tiles_of(rows);
    });
    return from_lane(__popc(__ballot_sync(~0u, end_tile <= number)) % 32, found);
  }
};

template <u32 GROUPS, u32 TILE_ROWS, class Offset> INLINE auto groups_from(u32 all_rows, Offset offset) {
  return Groups<GROUPS, TILE_ROWS, Offset>(all_rows, offset);
}
