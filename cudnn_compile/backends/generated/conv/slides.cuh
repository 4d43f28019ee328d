// How a depthwise filter slides along one axis: see slides.py. `Rows` and `Columns` add the lengths of their axis, which
// may vary: the image's `elements()`, and the `results()`.
template <int TAPS_, int UP_, int DOWN_, int DILATION, int FIRST_, int PHASE> struct Slide {
  static constexpr int TAPS = TAPS_, UP = UP_, DOWN = DOWN_, FIRST = FIRST_;
  // A run of results that starts at a multiple of UP meets the image from here on.
  static INLINE int start(int first_result) { return first_result / UP * DOWN + FIRST; }
  // Whether element `seen` and `tap` make a term of any result, and of which. Both count from the start of a run.
  static INLINE bool meet(int seen, int tap) { return (seen * UP + PHASE - tap * DILATION) % DOWN == 0; }
  static INLINE int result(int seen, int tap) { return (seen * UP + PHASE - tap * DILATION) / DOWN; }
  // The element, or the tap, that makes a term of `result` with the other. It is -1 if there is none.
  static INLINE int seen(int result, int tap) { return exactly(result * DOWN + tap * DILATION - PHASE, UP); }
  static INLINE int tap(int seen, int result) { return exactly(seen * UP + PHASE - result * DOWN, DILATION); }
  // The elements from the first tap to the last.
  static INLINE int first_under(int result) { return (result * DOWN - PHASE + UP - 1) / UP; }
  static INLINE int end_under(int result) { return (result * DOWN + (TAPS - 1) * DILATION - PHASE + UP) / UP; }

  static INLINE int exactly(int dividend, int divisor) { return dividend % divisor ? -1 : dividend / divisor; }
};

// A block's copy of the filters of so many channels to shared memory, as FLOAT. `at(channel, tap)` gives an address.
template <int THREADS, int CHANNELS, int TAPS> struct FilterCopy {
  static constexpr int ALONG = TAPS <= 12 ? 4 : TAPS <= 64 ? 8 : 32, ACROSS = THREADS / ALONG;  // threads
  static constexpr int ROUNDS = (CHANNELS - 1) / ACROSS + 1, TURNS = (TAPS - 1) / ALONG + 1;
  float held[ROUNDS][TURNS];

  template <class Visit> INLINE void each(Visit visit) {
    FOR(round, ROUNDS) FOR(turn, TURNS) {
      const u32 channel = threadIdx.x / ALONG + round * ACROSS, tap = threadIdx.x % ALONG + turn * ALONG;
      const bool is_real = ((round + 1) * ACROSS <= CHANNELS || channel < CHANNELS) && ((turn + 1) * ALONG <= TAPS || tap < TAPS);
      visit(is_real, channel, tap, held[round][turn]);
    }
  }
  template <class At> static INLINE void prefetch(At at) {
    for (u32 channel = threadIdx.x; channel < CHANNELS; channel += THREADS) ::prefetch(at(channel, 0));
  }
  template <class At> INLINE void read(At at) {
    each([&](bool is_real, u32 channel, u32 tap, float& weight) { weight = widen(load_if(is_real, at(channel, tap))); });
  }
  template <class At> INLINE void write(At at) {
    each([&](bool is_real, u32 channel, u32 tap, float weight) { if (is_real) *at(channel, tap) = weight; });
  }
};
