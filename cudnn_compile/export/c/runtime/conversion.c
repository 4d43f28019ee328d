/* ---- A weight in host memory, in the type and under the strides that the plan takes. */

/* Rounds a float to another type: to nearest, ties to even. Returns 0 if a finite value is too large for it.
 * FP8 takes an infinity as its largest value. */
static int convert_float(uint64_t *bits, cudnn_compile_type from, cudnn_compile_type to) {
  const int from_fraction = TYPES[from].fraction_bits, from_sign = 8 * TYPES[from].bytes - 1;
  const int to_fraction = TYPES[to].fraction_bits, to_sign = 8 * TYPES[to].bytes - 1;
  const int from_bias = (1 << (from_sign - from_fraction - 1)) - 1, to_bias = (1 << (to_sign - to_fraction - 1)) - 1;
  const uint64_t one = 1, from_all = (one << from_sign) - 1, to_all = (one << to_sign) - 1;
  /* The first pattern that is not finite. E4M3 has no infinity, and a single NaN. */
  const uint64_t from_end = from == CUDNN_COMPILE_FP8_E4M3 ? from_all : from_all >> from_fraction << from_fraction;
  const uint64_t to_end = to == CUDNN_COMPILE_FP8_E4M3 ? to_all : to_all >> to_fraction << to_fraction;
  const int is_fp8 = TYPES[to].bytes == 1;

  const uint64_t magnitude = *bits & from_all;
  *bits = *bits >> from_sign << to_sign;
  if (magnitude >= from_end) {
    const int is_nan = magnitude > from_end || magnitude == from_all;
    *bits |= is_nan ? to_all : is_fp8 ? to_end - 1 : to_end;
    return 1;
  }
  if (!magnitude) return 1;

  /* The value is significand * 2^scale. */
  const int field = (int)(magnitude >> from_fraction);
  const uint64_t significand = field ? magnitude - ((uint64_t)(field - 1) << from_fraction) : magnitude;
  const int scale = (field ? field : 1) - from_bias - from_fraction;
  const int leading = 63 - __builtin_clzll(significand) + scale;
  const int exponent = leading > 1 - to_bias ? leading : 1 - to_bias;
  const int dropped = exponent - to_fraction - scale;
  if (dropped >= 64) return 1;
  uint64_t kept = dropped > 0 ? significand >> dropped : significand << -dropped;
  const uint64_t rest = dropped > 0 ? significand - (kept << dropped) : 0;
  const uint64_t base = (uint64_t)(exponent + to_bias - 1) << to_fraction; /* the leading bit adds 1 to the exponent */
  if (is_fp8 && base + kept + (rest ? 1 : 0) >= to_end) return 0;
  if (rest && rest + (kept & 1) > one << (dropped - 1)) kept += 1;
  *bits |= base + kept;
  return base + kept < to_end;
}

/* Returns 0 if the other type cannot hold the integer. */
static int convert_integer(uint64_t *bits, cudnn_compile_type from, cudnn_compile_type to) {
  const uint64_t sign = TYPES[from].lowest < 0 ? (uint64_t)1 << (8 * TYPES[from].bytes - 1) : 0;
  *bits = (*bits ^ sign) - sign;
  return (int64_t)*bits >= TYPES[to].lowest && (int64_t)*bits <= TYPES[to].highest;
}

/* The array's own strides, over the axes of the tensor whose shape it has. */
static void strides_of(const cudnn_compile_array *array, const cudnn_compile_tensor *tensor, int64_t *stride) {
  int64_t step = 1;
  for (int axis = tensor->rank - 1; axis >= 0; step *= tensor->dim[axis--])
    stride[axis] = array->stride && tensor->dim[axis] > 1 ? array->stride[axis] : step;
}

static int has_strides(const cudnn_compile_tensor *tensor, const int64_t *stride) {
  for (int axis = 0; axis < tensor->rank; ++axis)
    if (tensor->dim[axis] > 1 && tensor->stride[axis] != stride[axis]) return 0;
  return 1;
}

/* Writes each of the array's elements to its place in `memory` or, if `only_compares`, checks that it is there. */
static Status lay_out(const cudnn_compile_array *array, const cudnn_compile_tensor *tensor, char *memory,
                      int only_compares) {
  const int64_t from_bytes = TYPES[array->type].bytes, to_bytes = TYPES[tensor->type].bytes;
  int (*const convert)(uint64_t *, cudnn_compile_type, cudnn_compile_type) =
      TYPES[tensor->type].fraction_bits ? convert_float : convert_integer;
  int64_t stride[CUDNN_COMPILE_MAX_RANK], position[CUDNN_COMPILE_MAX_RANK] = {0}, from = 0, to = 0;
  strides_of(array, tensor, stride);
  for (int axis = 0; axis >= 0;) {
    uint64_t bits = 0;
    memcpy(&bits, (const char *)array->data + from * from_bytes, (size_t)from_bytes);
    if (array->type != tensor->type && !convert(&bits, array->type, tensor->type)) {
      fail(CUDNN_COMPILE_USAGE_ERROR, "`%s` is %s, which cannot hold the value at ", tensor->name,
           TYPES[tensor->type].name);
      explain_list(position, tensor->rank);
      return CUDNN_COMPILE_USAGE_ERROR;
    }
    if (!only_compares) memcpy(memory + to * to_bytes, &bits, (size_t)to_bytes);
    else if (memcmp(memory + to * to_bytes, &bits, (size_t)to_bytes))
      return fail(CUDNN_COMPILE_USAGE_ERROR, "`%s` has strides that repeat elements, but its data does not",
                  tensor->name);

    for (axis = tensor->rank - 1; axis >= 0; --axis) { /* on to the next element */
      const int64_t move = position[axis] + 1 < tensor->dim[axis] ? 1 : -position[axis];
      position[axis] += move;
      from += move * stride[axis];
      to += move * tensor->stride[axis];
      if (move == 1) break;
    }
  }
  return CUDNN_COMPILE_SUCCESS;
}

/* Whether two elements may have one address: an axis steps by no more than those within it reach. */
static int may_repeat_elements(const cudnn_compile_tensor *tensor) {
  for (int axis = 0; axis < tensor->rank; ++axis) {
    int64_t reach = 0;
    for (int inner = 0; inner < tensor->rank; ++inner)
      if (inner != axis && tensor->stride[inner] <= tensor->stride[axis])
        reach += (tensor->dim[inner] - 1) * tensor->stride[inner];
    if (tensor->dim[axis] > 1 && tensor->stride[axis] <= reach) return 1;
  }
  return 0;
}

static Status copy_to_gpu(CUdeviceptr address, const void *data, size_t bytes, CUstream stream) {
  TRY(DRIVER(cuMemcpyHtoDAsync(address, data, bytes, stream)));
  return DRIVER(cuStreamSynchronize(stream));
}

static Status upload(const cudnn_compile_array *array, const cudnn_compile_tensor *tensor, CUdeviceptr address,
                     CUstream stream) {
  int64_t stride[CUDNN_COMPILE_MAX_RANK];
  strides_of(array, tensor, stride);
  if (array->type == tensor->type && has_strides(tensor, stride))
    return copy_to_gpu(address, array->data, tensor->bytes, stream);
  char *memory;
  TRY(ALLOCATE(memory, char, tensor->bytes));
  Status status = lay_out(array, tensor, memory, 0);
  if (!status && may_repeat_elements(tensor)) status = lay_out(array, tensor, memory, 1);
  if (!status) status = copy_to_gpu(address, memory, tensor->bytes, stream);
  free(memory);
  return status;
}
