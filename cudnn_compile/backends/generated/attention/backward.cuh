// What the kernels for dQ, dK and dV share. A block owns BM rows of one side, and streams the other in tiles of BN.
// For dQ it owns queries. For dK and dV it owns keys, so that its tiles of scores are transposed, and it streams the
// queries of the GROUP heads that share them. No two blocks add to one result, so the order of the sums is fixed.
constexpr bool OWNS_KEYS = $owns_keys;
constexpr Count GROUP = $group;
constexpr int BM = $bm, BN = $bn;

struct Share {
  Count tile, first_head, batch;
  INLINE Share(u32 block) {
    const u32 TILES = $tiles, GROUPS = HEADS / GROUP;
    // Under a causal mask the first keys take longest, and so do the last queries.
    tile = OWNS_KEYS ? block % TILES : TILES - 1 - block % TILES;
    first_head = block / TILES % GROUPS * GROUP, batch = block / TILES / GROUPS;
  }
};
