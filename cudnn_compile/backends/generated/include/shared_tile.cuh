// A tile in shared memory, swizzled so that eight neighbouring rows of one 16-byte chunk lie in different banks.
// Rows of 64 or 128 bytes lie as TMA writes them with the swizzle of that size, from a 1024-byte boundary on.
template <int ROW_BYTES> struct SharedTile {
  u8* start;
  INLINE u8* at(u32 row, u32 byte) const {
    constexpr u32 CHUNKS = ROW_BYTES < 128 ? ROW_BYTES / 16 : 8;
    return start + row * ROW_BYTES + (byte ^ row / (8 / CHUNKS) % CHUNKS * 16);
  }
};
