// The verifier's kernels. Types and shapes are arguments, so that one compilation serves every graph.
#define GRID_STRIDE_LOOP(i, count) for (u64 i = blockIdx.x * (u64)blockDim.x + threadIdx.x; i < (count); i += gridDim.x * blockDim.x)
#define DISPATCH_TYPE(type, action) switch (type) { $cases }

__device__ __noinline__ double read(const void* base, u64 at, u64 type) {
#define READ(T) return (double)widen(((const T*)base)[at])
  DISPATCH_TYPE(type, READ)
  return 0;
}
__device__ __noinline__ u64 encode(double value, u64 type) {
  u64 bits = 0;
#define ENCODE(T) { const T item = narrow<T>(same<T, boolean> ? value > 0 : value); memcpy(&bits, &item, sizeof(T)); break; }
  DISPATCH_TYPE(type, ENCODE)
  return bits;
}
INLINE u64 get_bits(const void* base, u64 at, u64 size) {
  return size == 1 ? ((const u8*)base)[at] : size == 2 ? ((const u16*)base)[at] : size == 4 ? ((const u32*)base)[at] : ((const u64*)base)[at];
}
INLINE void put_bits(void* base, u64 at, u64 size, u64 bits) {
  if (size == 1) ((u8*)base)[at] = bits;
  else if (size == 2) ((u16*)base)[at] = bits;
  else if (size == 4) ((u32*)base)[at] = bits;
  else ((u64*)base)[at] = bits;
}
// SplitMix64's mixing function.
INLINE u64 scramble(u64 x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ x >> 27) * 0x94d049bb133111ebull;
  return x ^ x >> 31;
}
INLINE void warp_atomic_add(double* total, double part) {
  for (int offset = 16; offset; offset /= 2) part += __shfl_xor_sync(~0u, part, offset);
  if (threadIdx.x % 32 == 0 && part != 0) atomicAdd(total, part);
}

// An attention mask as programs write them. Whole rows are hidden by finite numbers, as left padding does to the
// padded queries, and parts of rows by those or by -inf.
INLINE double masked(double value, u64 row, u64 column, u64 row_length, double lowest) {
  const bool is_padding = 3 * column + 3 <= row_length;
  switch (row % 8) {
    case 0: return lowest;
    case 1: return is_padding ? lowest : value;
    case 2: return is_padding ? -INFINITE : value;
    case 3: return is_padding ? fmax(-1e4, lowest) : 0;
    case 4: return fmax(-1e9, lowest);
    case 5: return fmax(-1e30, lowest);
    default: return value;
  }
}

// Writes `count` values: `centre` plus up to `radius` either way, bell-shaped if `bell`, or any bits if `radius` is
// negative. One in `period`, if that is not 0, is NaN or infinite. With a `row_length`, every fourth row is constant
// or, if `lowest` is not 0, the rows are masked. With `changed`, it counts differences instead.
extern "C" __global__ void fill(void* base, u64 count, u64 type, u64 size, u64 seed, double centre, double radius,
                                u64 bell, u64 period, u64 row_length, double lowest, double* changed) {
  grid_dependency_wait();
  double differences = 0;
  GRID_STRIDE_LOOP(i, count) {
    const u64 noise = scramble(i * 0x9e3779b97f4a7c15ull + scramble(seed + 1));
    const float first = (u32)noise * 0x1p-31f - 1, second = (u32)(noise >> 32) * 0x1p-31f - 1;
    double value = centre + radius * (bell ? (first + second) * 0.5 + (noise & 255) * 0x1p-40 : first);
    if (period && (i + seed) % period == 0) value = i / period % 3 == 0 ? NOT_A_NUMBER : i / period % 3 == 1 ? INFINITE : -INFINITE;
    if (lowest != 0) value = masked(value, i / row_length, i % row_length, row_length, lowest);
    else if (row_length && i / row_length % 4 == 3) value = centre;
    const u64 bits = radius < 0 ? noise >> (64 - 8 * size) : encode(value, type);
    if (changed) differences += get_bits(base, i, size) != bits;
    else put_bits(base, i, size, bits);
  }
  if (changed) warp_atomic_add(changed, differences);
}

// Counts the 16-byte words that are not all `pattern`.
extern "C" __global__ void count_changed(const u64* base, u64 count, u64 pattern, double* changed) {
  grid_dependency_wait();
  double differences = 0;
  GRID_STRIDE_LOOP(i, count) {
    const Pack<u64, 2> word = load<2>(base + 2 * i);
    differences += word.items[0] != pattern || word.items[1] != pattern;
  }
  warp_atomic_add(changed, differences);
}

struct Layout { u64 rank, dim[8], stride[8]; };  // innermost axis first

// Totals over a tensor. `fill` and `count_changed` write their count to the first.
struct Findings {
  double far;             // elements whose error is past the tolerance
  double special;         // elements that the references agree are NaN or infinite
  double wrong_kind;      // elements that differ from the references in being finite, NaN or infinite
  double judged;          // finite elements that rounding does not decide; the norms cover these
  double agreed;          // elements that rounding decides, and on which the two references agree
  double disputed;        // those of `agreed` on which the result differs
  double nonzero;         // judged elements that are not 0
  double log_size;        // the sum of their magnitudes' approximate log2
  double signal;          // the squared norm of the exact result, in units of `typical`
  double error;           // likewise, of the result's error
  double expected_error;  // likewise, of the rounded evaluation's error
  double largest;         // the largest judged magnitude, in units of `typical`
};

// Compares a result with the references, which are packed in the same axis order, and overwrites it with `poison`.
// `up` and `down` are the exact evaluation with its sensitive values nudged: where they stray from it by more than
// `steep` allows, rounding decides the element, and it is judged by that spread alone and left out of the norms.
// Of those elements, it counts the ones on which the two references agree, and how many of them the result disputes.
extern "C" __global__ void compare(void* result, Layout layout, u64 count, u64 type, u64 size, const void* rounded,
                                   const void* exact, const void* up, const void* down, u64 exact_type, double typical,
                                   double tolerance, double steep, u64 any_special, u64 erase, u64 poison, Findings* out) {
  grid_dependency_wait();
  Findings own = {};
  GRID_STRIDE_LOOP(i, count) {
    u64 at = 0, rest = i;
    _Pragma("unroll 1") for (u64 axis = 0; axis + 1 < layout.rank; ++axis)
      at += rest % layout.dim[axis] * layout.stride[axis], rest /= layout.dim[axis];
    at += rest * layout.stride[layout.rank - 1];
    const double got = read(result, at, type), truth = read(exact, i, exact_type), model = read(rounded, i, type);
    const double high = up == exact ? truth : read(up, i, exact_type), low = up == exact ? truth : read(down, i, exact_type);
    const auto finite = [](double v) { return fabs(v) < INFINITE; };
    const auto alike = [&](double v) { return finite(v) ? finite(truth) : any_special ? !finite(truth) : v == truth || (v != v && truth != truth); };
    bool far = false;
    if (alike(model) && alike(high) && alike(low)) {
      own.special += !finite(truth), own.wrong_kind += !alike(got);
      if (finite(truth) && finite(got)) {
        const double spread = fmax(fabs(high - truth), fabs(low - truth)), scale = fabs(truth) + typical;
        const double error = fabs(got - truth), expected = fabs(model - truth), margin = 2 * spread + 4 * expected;
        far = tolerance + margin == 0 ? get_bits(result, at, size) != get_bits(rounded, i, size) : error > tolerance * scale + margin;
        if (spread <= steep * scale) {
          const double unit = 1 / typical;  // keeps the squares in range
          own.judged += 1, own.nonzero += truth != 0;
          if (truth != 0) own.log_size += (__double_as_longlong(fabs(truth)) >> 32) * 0x1p-20 - 1023;
          own.signal += truth * unit * (truth * unit), own.largest = fmax(own.largest, fabs(truth) * unit);
          own.error += error * unit * (error * unit), own.expected_error += expected * unit * (expected * unit);
        } else if (expected <= tolerance * scale) {
          own.agreed += 1, own.disputed += error > tolerance * scale + 4 * expected;
        }
      }
    }
    own.far += far;
    if (erase) put_bits(result, at, size, poison);
  }
  warp_atomic_add(&out->far, own.far), warp_atomic_add(&out->judged, own.judged), warp_atomic_add(&out->nonzero, own.nonzero);
  warp_atomic_add(&out->special, own.special), warp_atomic_add(&out->wrong_kind, own.wrong_kind);
  warp_atomic_add(&out->agreed, own.agreed), warp_atomic_add(&out->disputed, own.disputed);
  warp_atomic_add(&out->log_size, own.log_size), warp_atomic_add(&out->signal, own.signal), warp_atomic_add(&out->error, own.error);
  warp_atomic_add(&out->expected_error, own.expected_error);
  for (int offset = 16; offset; offset /= 2) own.largest = fmax(own.largest, __shfl_xor_sync(~0u, own.largest, offset));
  if (threadIdx.x % 32 == 0) atomicMax((u64*)&out->largest, (u64)__double_as_longlong(own.largest));
}
