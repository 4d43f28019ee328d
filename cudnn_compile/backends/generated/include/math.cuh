// The functions that the pointwise modes call. QUICK is set where every result is rounded to 16 bits: it allows
// approximations whose error is below that rounding.
template <class R> constexpr bool quick = QUICK && same<R, float>;

// Adding -0 changes no value, and the compiler never contracts these intrinsics into a multiply-add.
INLINE float unfused(float x) { return __fadd_rn(x, -0.f); }
INLINE double unfused(double x) { return __dadd_rn(x, -0.); }

// Integer arithmetic is in i64, and saturates.
constexpr i64 I64_MAX = 0x7fffffffffffffffll, I64_MIN = -I64_MAX - 1;
INLINE i64 saturated(bool negative) { return negative ? I64_MIN : I64_MAX; }

template <class R> INLINE R plus(R a, R b) {
  if constexpr (is_real<R>) return a + b;
  else {
    const i64 wrapped = (u64)a + b;
    return ((a ^ wrapped) & (b ^ wrapped)) < 0 ? saturated(a < 0) : wrapped;
  }
}

template <class R> INLINE R minus(R a, R b) {
  if constexpr (is_real<R>) return a - b;
  else {
    const i64 wrapped = (u64)a - b;
    return ((a ^ b) & (a ^ wrapped)) < 0 ? saturated(a < 0) : wrapped;
  }
}

template <class R> INLINE R times(R a, R b) {
  if constexpr (is_real<R>) return a * b;
  else {
    const i64 low = (u64)a * b, high = __mul64hi(a, b);
    return high == low >> 63 ? low : saturated(high < 0);
  }
}

template <class R> INLINE R wrapping_plus(R a, R b) {
  if constexpr (is_real<R>) return a + b;
  else return (u64)a + b;
}
template <class R> INLINE R wrapping_times(R a, R b) {
  if constexpr (is_real<R>) return a * b;
  else return (u64)a * b;
}
// A count that is negative, or 64 or more, shifts every bit out.
INLINE i64 shift_left(i64 a, i64 count) { return (u64)count < 64 ? (u64)a << count : 0; }
INLINE i64 shift_right(i64 a, i64 count) { return a >> ((u64)count < 64 ? count : 63); }

template <class R> INLINE R plus_square(R a, R b) {
  if constexpr (is_real<R>) return a + b * b;
  else {
    const u64 square = (u64)b * b, room = (u64)I64_MAX - a;
    return __mul64hi(b, b) != 0 || square > room ? I64_MAX : (i64)(a + square);
  }
}

template <class R> INLINE R negated(R a) {
  if constexpr (is_real<R>) return -a;
  else return a == I64_MIN ? I64_MAX : -a;
}

template <class R> INLINE R divide(R a, R b) {
  if constexpr (is_real<R>) return a / b;
  else return b == 0 ? 0 : b == -1 ? negated(a) : a / b;
}
template <class R> INLINE R modulo(R a, R b) {
  if constexpr (is_real<R>) return fmod(a, b);
  else return b == 0 || b == -1 ? 0 : a % b;
}
template <class R> INLINE R floor_modulo(R a, R b) {
  const R rest = modulo(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
template <class R, bool WRAPS = false> INLINE R power(R a, R b) {
  if constexpr (is_real<R>) return pow(a, b);
  else {
    if (b < 0 && a != 1 && a != -1) return 0;
    i64 result = 1, square = a;
    for (u64 rest = b < 0 ? b & 1 : b; rest; rest >>= 1) {
      if (rest & 1) result = WRAPS ? wrapping_times(result, square) : times(result, square);
      square = WRAPS ? wrapping_times(square, square) : times(square, square);
    }
    return result;
  }
}
template <class R> INLINE R maximum(R a, R b) { return a > b || a != a ? a : b; }
template <class R> INLINE R minimum(R a, R b) { return a < b || a != a ? a : b; }
// Whether `a` is what `maximum` or `minimum` made of its row.
template <class R> INLINE bool is_extreme(R a, R extreme) { return a == extreme || a != a; }
template <class R> INLINE R magnitude(R a) {
  if constexpr (is_real<R>) return fabs(a);
  else return a < 0 ? negated(a) : a;
}
template <class R> INLINE R round_up(R a) {
  if constexpr (is_real<R>) return ceil(a);
  else return a;
}
template <class R> INLINE R round_down(R a) {
  if constexpr (is_real<R>) return floor(a);
  else return a;
}

template <class R> INLINE R relu(R x, R lower, R upper, R slope) {
  if (slope == 0 && lower <= upper) {  // in this order a ReLU6 is one instruction, and its floor a part of the rounding
    const R capped = x > upper ? upper : x;
    return capped <= lower ? lower : capped;
  }
  return x <= lower ? (slope == 0 ? lower : lower + slope * (x - lower)) : x > upper ? upper : x;
}
template <class R> INLINE R relu_backward(R dy, R x, R lower, R upper, R slope) {
  return x <= lower ? (slope == 0 ? 0 : dy * slope) : x >= upper && upper < INFINITE ? 0 : dy;
}

template <class R> INLINE R exponential(R x) {
  if constexpr (quick<R>) return quick_exp2(x * 1.44269504f);
  else return exp(x);
}

// A rotation needs a small absolute error, not a relative one. The quick forms are within 2^-19 up to 2^24 radians.
INLINE float within_a_turn(float angle) {
  const float turns = rintf(angle * 0.159154943f);
  return fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, angle));  // 2 pi, in two parts
}
template <class R> INLINE R rotation_cos(R angle) {
  if constexpr (quick<R>) return quick_cos(within_a_turn(angle));
  else return cos(angle);
}
template <class R> INLINE R rotation_sin(R angle) {
  if constexpr (quick<R>) return quick_sin(within_a_turn(angle));
  else return sin(angle);
}

template <class R> INLINE R sigmoid(R x) {
  if constexpr (quick<R>) return quick_reciprocal(1 + quick_exp2(x * -1.44269504f));
  else return 1 / (1 + exp(-x));
}
template <class R> INLINE R sigmoid_slope(R x) {
  const R small = sigmoid(-fabs(x));
  return small * (1 - small);
}
template <class R> INLINE R tanh_slope(R x) { return 4 * sigmoid_slope(2 * x); }
template <class R> INLINE R swish_slope(R x) { return sigmoid(x) + x * sigmoid_slope(x); }
template <class R> INLINE R softplus(R x) { return (x > 0 ? x : 0) + log1p(exp(-fabs(x))); }

template <class R> INLINE R normal_pdf(R x) { return (R)0.3989422804014327 * exp(x * x * (R)-0.5); }
template <class R> INLINE R normal_cdf(R x) {
  if constexpr (quick<R>) {
    // A minimax fit of log2 of the tail. Its relative error is under HALF's rounding for |x| < 5, past which HALF
    // underflows, and under BFLOAT16's for |x| < 13. It falls for ever after.
    const float fit[] = {-5.0084164e-07f, 2.5558513e-05f, -0.00054636092f, 0.0064838723f, -0.048554844f, -0.46511422f, -1.1485145f, -1};
    float log_tail = fit[0];
    FOR(i, 7) log_tail = log_tail * fabsf(x) + fit[i + 1];
    const float tail = quick_exp2(log_tail);
    return x > 0 ? 1 - tail : tail;
  } else return (R)0.5 * erfc(x * (R)-0.7071067811865476);
}

// The tanh form of GELU is x * sigmoid(x * (LINEAR + CUBIC * x^2)).
constexpr double GELU_LINEAR = 1.5957691216057308, GELU_CUBIC = GELU_LINEAR * 0.044715;
template <class R> INLINE R gelu_tanh(R x) { return x * sigmoid(x * ((R)GELU_LINEAR + (R)GELU_CUBIC * x * x)); }
template <class R> INLINE R gelu_tanh_slope(R x) {
  const R inner = x * ((R)GELU_LINEAR + (R)GELU_CUBIC * x * x);
  return sigmoid(inner) + x * sigmoid_slope(inner) * ((R)GELU_LINEAR + (R)(3 * GELU_CUBIC) * x * x);
}

// Moves x as rounding might have: by `step` of its own size plus `typical`.
template <class R> INLINE R nudged(R x, R step, R typical) {
  return fabs(x) < INFINITE ? x + step * (fabs(x) + typical) : x;
}
