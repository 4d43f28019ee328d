/* ---- Taking the weights, and running the launches that prepare them, with no more in memory than they need. */

enum { ALLOCATION_ALIGNMENT = 256 }; /* what the driver promises */

static int is_single(const int64_t *dim, int rank) {
  for (int axis = 0; axis < rank; ++axis)
    if (dim[axis] != 1) return 0;
  return 1;
}

/* A single element may come at any rank. */
static int has_shape(const cudnn_compile_array *array, const cudnn_compile_tensor *tensor) {
  if (is_single(array->dim, array->rank) && is_single(tensor->dim, tensor->rank)) return 1;
  return array->rank == tensor->rank && !memcmp(array->dim, tensor->dim, sizeof(int64_t) * (size_t)tensor->rank);
}

/* Adds a line to the message and returns 1 if the array cannot be that weight. */
static int explain_misfit(const cudnn_compile_array *array, const cudnn_compile_tensor *weight) {
  const char *name = weight->name;
  if (!array->data || array->rank < 0 || (array->rank && !array->dim) ||
      (size_t)array->type >= sizeof TYPES / sizeof *TYPES) {
    explain("\n  `%s` lacks its data, its shape or its type", name);
    return 1;
  }
  if (!has_shape(array, weight)) {
    explain("\n  `%s` has shape ", name);
    explain_list(array->dim, array->rank);
    explain(", but the plan takes ");
    explain_list(weight->dim, weight->rank);
    return 1;
  }
  const Type *given = &TYPES[array->type], *wanted = &TYPES[weight->type];
  /* Integers in place of floats are a quantized checkpoint's, which mean nothing without their scales. */
  if (array->is_on_device ? given != wanted : !given->fraction_bits != !wanted->fraction_bits) {
    explain("\n  `%s` is %s, but the plan takes %s", name, given->name, wanted->name);
    return 1;
  }
  if (!array->is_on_device) return 0;
  int64_t stride[CUDNN_COMPILE_MAX_RANK];
  strides_of(array, weight, stride);
  if (!has_strides(weight, stride)) {
    explain("\n  `%s` has strides ", name);
    explain_list(stride, weight->rank);
    explain(", but the plan takes ");
    explain_list(weight->stride, weight->rank);
    return 1;
  }
  if ((uintptr_t)array->data % weight->alignment == 0) return 0;
  explain("\n  `%s` is not aligned to %zu bytes", name, weight->alignment);
  return 1;
}

/* Adds a line to the message for each weight that has no array that fits, and returns how many those are. */
static int explain_faults(const Program *program, const cudnn_compile_array **by_slot) {
  const int first = first_weight_slot(program);
  int faults = 0;
  for (int slot = first; slot < first + program->info->num_weights; ++slot) {
    const cudnn_compile_tensor weight = tensor_in(&program->slots[slot], NULL);
    if (!by_slot[slot]) explain("\n  `%s` is missing", weight.name);
    faults += !by_slot[slot] || explain_misfit(by_slot[slot], &weight);
  }
  return faults;
}

/* Finds each weight's array. */
static Status match_weights(const Program *program, const cudnn_compile_array *arrays, size_t count,
                            const cudnn_compile_array **by_slot) {
  const int first = first_weight_slot(program);
  for (size_t i = 0; arrays && i < count; ++i) {
    const int slot = find_slot(program, arrays[i].name, first, program->info->num_weights);
    if (slot < 0) continue;
    if (by_slot[slot]) return fail(CUDNN_COMPILE_USAGE_ERROR, "two arrays have the name `%s`", arrays[i].name);
    by_slot[slot] = &arrays[i];
  }
  char earlier_message[sizeof error_message];
  memcpy(earlier_message, error_message, sizeof error_message);
  const int faults = explain_faults(program, by_slot); /* only to count them, since a long list is cut short */
  memcpy(error_message, earlier_message, sizeof error_message);
  if (!faults) return CUDNN_COMPILE_SUCCESS;
  fail(CUDNN_COMPILE_USAGE_ERROR, "the arrays lack, or do not fit, %d of the %d weights:", faults,
       program->info->num_weights);
  explain_faults(program, by_slot);
  return CUDNN_COMPILE_USAGE_ERROR;
}

/* Gives a slot its memory, unless it has some. `array` is NULL for a buffer. */
static Status hold(Model *model, int slot, const cudnn_compile_array *array) {
  Held *held = &model->held[slot];
  if (held->address) return CUDNN_COMPILE_SUCCESS;
  if (array && array->is_on_device) {
    held->address = (CUdeviceptr)(uintptr_t)array->data;
    return CUDNN_COMPILE_SUCCESS;
  }
  const cudnn_compile_tensor tensor = tensor_in(&model->program->slots[slot], NULL);
  const size_t slack = tensor.alignment > ALLOCATION_ALIGNMENT ? tensor.alignment - ALLOCATION_ALIGNMENT : 0;
  CUdeviceptr allocation;
  const Status status = DRIVER(cuMemAlloc(&allocation, tensor.bytes + slack));
  if (status) {
    explain(", for the %zu bytes of `%s`", tensor.bytes, tensor.name);
    return status;
  }
  held->allocation = allocation;
  held->address = (allocation + tensor.alignment - 1) / tensor.alignment * tensor.alignment;
  return array ? upload(array, &tensor, held->address, model->own_stream) : CUDNN_COMPILE_SUCCESS;
}

static void let_go(Held *held) {
  if (held->allocation) cuMemFree(held->allocation);
  held->allocation = held->address = 0;
}

static void let_go_of_all(Model *model) {
  for (int slot = 0; model->held && slot < model->program->num_slots; ++slot) let_go(&model->held[slot]);
}

/* A weight is uploaded, and a buffer allocated, at its first use. Unless calls read it, it is let go after its last. */
static Status run_once(Model *model, int position, const Loaded *by_code, const cudnn_compile_array **by_slot,
                       const Values *values) {
  const Program *program = model->program;
  const Launch *launch = &program->preparing[position];
  for (int i = 0; i < launch->num_arguments; ++i) {
    const int slot = launch->arguments[i].place.slot;
    if (slot < 0) continue;
    TRY(hold(model, slot, by_slot[slot]));
    values->addresses[slot] = model->held[slot].address;
  }
  Prepared prepared;
  memset(&prepared, 0, sizeof prepared);
  int has_changed;
  Status status = open_launch(&prepared, launch, by_code);
  if (!status) status = fill_launch(program, &prepared, values, &has_changed);
  if (!status) status = launch_each(model, &prepared, 1, model->own_stream);
  if (!status) status = DRIVER(cuStreamSynchronize(model->own_stream));
  close_launch(&prepared);
  for (int i = 0; !status && i < launch->num_arguments; ++i) {
    const int slot = launch->arguments[i].place.slot;
    if (slot >= 0 && program->slots[slot].last_use == position) let_go(&model->held[slot]);
  }
  return status;
}

static Status prepare_weights(Model *model, Loaded *by_code, const cudnn_compile_array **by_slot,
                              const Values *values) {
  const Program *program = model->program;
  TRY(wait_until_idle()); /* any stream may still be writing the caller's arrays */
  if (!model->own_stream) TRY(DRIVER(cuStreamCreate(&model->own_stream, CU_STREAM_NON_BLOCKING)));
  TRY(load_launches(model, program->preparing, program->num_preparing, by_code));
  for (int position = 0; position < program->num_preparing; ++position)
    TRY(run_once(model, position, by_code, by_slot, values));
  for (int slot = first_weight_slot(program); slot < program->num_slots; ++slot)
    if (program->slots[slot].last_use == KEPT) TRY(hold(model, slot, by_slot[slot]));
  return CUDNN_COMPILE_SUCCESS;
}

static Status set_weights(Model *model, const cudnn_compile_array *arrays, size_t count) {
  const Program *program = model->program;
  if (model->has_weights)
    return fail(CUDNN_COMPILE_USAGE_ERROR, "%s has its weights already: for others, create it again",
                program->info->name);
  const cudnn_compile_array **by_slot = NULL;
  Loaded *by_code = NULL;
  Values values = {NULL, NULL, NULL, NULL};
  Status status = ALLOCATE(by_slot, const cudnn_compile_array *, program->num_slots);
  if (!status) status = ALLOCATE(by_code, Loaded, program->num_codes);
  if (!status) status = ALLOCATE(values.addresses, CUdeviceptr, program->num_slots);
  if (!status) status = match_weights(program, arrays, count, by_slot);
  if (!status) status = prepare_weights(model, by_code, by_slot, &values);
  if (status) let_go_of_all(model);
  model->has_weights = !status;
  unload(program, by_code);
  free(by_slot);
  free(values.addresses);
  return status;
}

static Status get_weight(const Model *model, const char *name, cudnn_compile_array *array) {
  const Program *program = model->program;
  if (!name || !array) return fail(CUDNN_COMPILE_USAGE_ERROR, "`name` or `array` is NULL");
  const int slot = find_slot(program, name, first_weight_slot(program), program->info->num_weights);
  if (slot < 0) return fail(CUDNN_COMPILE_USAGE_ERROR, "the plan has no weight `%s`", name);
  if (!model->held[slot].address) return fail(CUDNN_COMPILE_USAGE_ERROR, "the plan does not hold `%s` as it is", name);
  const Slot *weight = &program->slots[slot];
  array->name = weight->name;
  array->data = (const void *)(uintptr_t)model->held[slot].address;
  array->is_on_device = 1;
  array->type = weight->type;
  array->rank = weight->rank;
  array->dim = weight->dim; /* a weight's sizes are all numbers */
  array->stride = weight->stride;
  return CUDNN_COMPILE_SUCCESS;
}
