// Where WGMMA finds its operands in a stage. A step along K is four instructions, and A comes in slabs of 64 rows.
#include "fragments.cuh"
#include "shared_tile.cuh"

// WGMMA reads it from shared memory, with the 128-byte swizzle: groups of eight lines lie 1024 bytes apart and, where
// the lines run across K, chunks of 64 elements lie 8192 apart.
template <bool ALONG_K> struct SharedOperand {
  u64 descriptor;
  INLINE SharedOperand(u32 address, int slab = 0)
      : descriptor(((address + slab * 8192) & 0x3ffff) >> 4 | 512ull << 16 | 64ull << 32 | 1ull << 62) {}
  INLINE u64 part(int instruction, int later_slabs = 0) const {
    return descriptor + later_slabs * 512 + instruction * (ALONG_K ? 2 : 128);
  }
};

// An 8-bit A, widened to the 16-bit type T in registers. A slab is 64 rows of 64 bytes, along K or across it.
// The rows g and g + 8 of a warp's fragments are given its rows 2g and 2g + 1, so that a thread's sums are neighbours.
template <class T, class Narrow, bool ALONG_K> struct WidenedOperand {
  u32 fragments[4][4];
  INLINE WidenedOperand(u32 address, int slab) {
    const SharedTile<64> tile{(u8*)__cvta_shared_to_generic(address + slab * 4096)};
    const u32 lane = threadIdx.x % 32, first_row = threadIdx.x % 128 / 32 * 16;
    u32 words[8];  // for each 8 terms, this thread's two of the one row and its two of the other
    if constexpr (ALONG_K) {
      // Half the lanes read their second row first, which avoids bank conflicts.
      const u32 row = first_row + lane / 4 * 2, swapped = lane / 16;
      FOR(i, 8) {
        const u32 first = *(const u16*)tile.at(row + swapped, 8 * i + lane % 4 * 2);
        const u32 second = *(const u16*)tile.at(row + 1 - swapped, 8 * i + lane % 4 * 2);
        words[i] = __byte_perm(first, second, swapped ? 0x1054 : 0x5410);
      }
    } else {
      FOR(half, 2) {
        u32 interleaved[4];
        ldmatrix_trans(interleaved, tile.at(32 * half + lane, first_row));
        FOR(i, 4) words[4 * half + i] = __byte_perm(interleaved[i], 0, 0x3120);
      }
    }
    FOR(i, 8) FOR(row, 2) {
      u32& fragment = fragments[i / 2][i % 2 * 2 + row];
      fragment = widen_pair<T, Narrow>(words[i], row);
      fence_register(fragment);
    }
  }
  INLINE const u32 (&part(int instruction) const)[4] { return fragments[instruction]; }
};
