// Storing rows of 16-bit results from the tensor cores' layout in 16-byte vectors, wherever the rows start and end.
#include "fragments.cuh"

// The four threads that share a row make one each, and give it 32 columns at a time. Every lane of the warp takes part.
// With ALIGNED, the row starts on a 16-byte boundary.
template <class T, bool ALIGNED> struct RaggedRow {
  T* start;
  int length;  // 0 for a row that is not stored
  u32 previous[4] = {};

  // `values[2 * octet + e]` is the thread's column `e` in that octet of the 32 from `first` on.
  INLINE void add(int first, const float (&values)[8]) {
    u32 words[4];
    FOR(octet, 4) words[octet] = pack_pair<T>(values[2 * octet], values[2 * octet + 1]);
    exchange_runs<1>(words);
    write(first, words, first == 0);
  }
  INLINE void finish(int end) {
    if constexpr (!ALIGNED) write(end, previous, true);
  }

  // A thread has eight neighbours. It stores the vector that ends among them, and starts in the thread before.
  INLINE void write(int first, const u32 (&own)[4], bool is_edge) {
    const int place = threadIdx.x % 4, shift = ALIGNED ? 0 : (u64)start / 2 % 8;
    Pack<T, 8> vector = {{own[0], own[1], own[2], own[3]}};
    if constexpr (!ALIGNED) {
      u32 words[8];
      FOR(i, 4) {
        words[i] = __shfl_sync(~0u, place == 3 ? previous[i] : own[i], threadIdx.x % 32 - place + (place + 3) % 4);
        words[4 + i] = previous[i] = own[i];
      }
      UNROLL for (int i = 7; i >= 2; --i) words[i] = shift & 4 ? words[i - 2] : words[i];
      UNROLL for (int i = 7; i >= 3; --i) words[i] = shift & 2 ? words[i - 1] : words[i];
      FOR(i, 4) vector.words[i] = __byte_perm(words[3 + i], words[4 + i], shift & 1 ? 0x5432 : 0x7654);
    }
    const int column = first + 8 * place - shift;
    T* const to = start + column;
    if (column >= 0 && column + 8 <= length) *(Pack<T, 8>*)to = vector;
    else if (!ALIGNED && is_edge) {
      FOR(e, 8) if ((u32)(column + e) < (u32)length) to[e] = T{(u16)(vector.words[e / 2] >> e % 2 * 16)};
    } else {  // only the matrix's last columns come here, and a loop costs the others one branch
      _Pragma("unroll 1") for (int e = 0; column + e < length; ++e) {
        to[e] = T{(u16)vector.words[0]};
        FOR(i, 4) vector.words[i] = __byte_perm(vector.words[i], vector.words[(i + 1) % 4], 0x5432);
      }
    }
  }
};
