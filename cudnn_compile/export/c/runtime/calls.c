/* ---- Calls. Each is compared with the one before it, and only what differs is checked and prepared again. */

enum { MOST_BINDINGS = 64 };

/* A band's launches, as the last call on one stream and workspace left them. */
typedef struct Binding {
  struct Binding *next;
  const Band *band;
  CUstream stream;
  void *workspace;
  Values values;
  CUdeviceptr *ends; /* by slot: where its memory ends */
  char *has_moved;   /* by slot, in this call */
  Prepared *launches;
  Segment *segments;
  int num_segments;
  int is_filled;
} Binding;

/* Takes the binding that `link` points to out of its list. */
static void drop_binding(Binding **link) {
  Binding *binding = *link;
  *link = binding->next;
  for (int i = 0; i < binding->num_segments; ++i) drop_graph(&binding->segments[i]);
  for (int i = 0; binding->launches && i < binding->band->num_launches; ++i) close_launch(&binding->launches[i]);
  free(binding->values.addresses);
  free(binding->values.scalars);
  free(binding->values.params);
  free(binding->values.computed);
  free(binding->ends);
  free(binding->has_moved);
  free(binding->launches);
  free(binding->segments);
  free(binding);
}

static Status open_binding(const Model *model, Binding *binding) {
  const Program *program = model->program;
  const Band *band = binding->band;
  TRY(ALLOCATE(binding->values.addresses, CUdeviceptr, program->num_slots));
  TRY(ALLOCATE(binding->values.scalars, cudnn_compile_value, program->info->num_scalars));
  TRY(ALLOCATE(binding->values.params, int64_t, program->info->num_params));
  TRY(ALLOCATE(binding->values.computed, int64_t, program->formulas->num_computed));
  TRY(ALLOCATE(binding->ends, CUdeviceptr, program->num_slots));
  TRY(ALLOCATE(binding->has_moved, char, program->num_slots));
  TRY(ALLOCATE(binding->launches, Prepared, band->num_launches));
  TRY(ALLOCATE(binding->segments, Segment, band->num_launches));
  for (int slot = first_weight_slot(program); slot < program->num_slots; ++slot) {
    const CUdeviceptr address = model->held[slot].address;
    binding->values.addresses[slot] = address;
    binding->ends[slot] = address ? address + tensor_in(&program->slots[slot], NULL).bytes : 0;
  }
  for (int i = 0; i < band->num_launches; ++i) {
    TRY(open_launch(&binding->launches[i], &band->launches[i], model->loaded));
    if (!i || band->launches[i].uids || band->launches[i - 1].uids)
      binding->segments[binding->num_segments++].launches = &binding->launches[i];
    binding->segments[binding->num_segments - 1].count += 1;
  }
  return CUDNN_COMPILE_SUCCESS;
}

/* Puts the call's binding first in the model's list. A new one may take the place of that which has waited longest. */
static Status choose_binding(Model *model, const Band *band, CUstream stream, void *workspace) {
  Binding **link = &model->bindings;
  for (int position = 1; *link; ++position, link = &(*link)->next) {
    if ((*link)->band == band && (*link)->stream == stream && (*link)->workspace == workspace) break;
    if (position == MOST_BINDINGS) {
      drop_binding(link);
      break;
    }
  }
  Binding *binding = *link;
  if (binding) {
    *link = binding->next;
  } else {
    TRY(check_allocated(binding = (Binding *)calloc(1, sizeof(Binding))));
    binding->band = band;
    binding->stream = stream;
    binding->workspace = workspace;
  }
  binding->next = model->bindings;
  model->bindings = binding;
  return CUDNN_COMPILE_SUCCESS;
}

/* Returns whether the bytes differed. */
static int take_bytes(void *held, const void *given, size_t bytes) {
  if (!bytes || !memcmp(held, given, bytes)) return 0;
  memcpy(held, given, bytes);
  return 1;
}

/* After a failure the binding holds parts of two calls, and must be dropped. */
static Status fill_binding(const Model *model, Binding *binding, const cudnn_compile_arguments *arguments) {
  const Program *program = model->program;
  const cudnn_compile_info *info = program->info;
  Values *values = &binding->values;
  if (!binding->is_filled) TRY(open_binding(model, binding));

  const size_t param_bytes = sizeof(int64_t) * (size_t)info->num_params;
  const int is_resized = take_bytes(values->params, arguments->params, param_bytes) || !binding->is_filled;
  if (is_resized && info->num_params) program->formulas->compute(values->params, values->computed);
  const size_t scalar_bytes = sizeof(cudnn_compile_value) * (size_t)info->num_scalars;
  int has_changed = take_bytes(values->scalars, arguments->scalars, scalar_bytes) || is_resized;

  const int num_given = info->num_tensors + (info->workspace_bytes ? 1 : 0);
  for (int slot = 0; slot < num_given; ++slot) {
    const void *given = slot < info->num_tensors ? arguments->tensors[slot] : arguments->workspace;
    const CUdeviceptr address = (CUdeviceptr)(uintptr_t)given;
    binding->has_moved[slot] = is_resized || address != values->addresses[slot];
    if (!binding->has_moved[slot]) continue;
    TRY(check_address(&program->slots[slot], address));
    values->addresses[slot] = address;
    binding->ends[slot] = address + tensor_in(&program->slots[slot], values->computed).bytes;
    has_changed = 1;
  }
  if (!has_changed) return CUDNN_COMPILE_SUCCESS;

  for (int slot = 0; slot < num_given; ++slot)
    if (binding->has_moved[slot]) TRY(check_overlaps_of(program, values, binding->ends, slot));
  for (int i = 0; i < binding->num_segments; ++i) TRY(fill_segment(program, &binding->segments[i], values));
  binding->is_filled = 1;
  return CUDNN_COMPILE_SUCCESS;
}

static Status run_call(Model *model, const cudnn_compile_arguments *arguments, CUstream stream) {
  const Program *program = model->program;
  if (!arguments || !arguments->tensors) return fail(CUDNN_COMPILE_USAGE_ERROR, "no tensors were given");
  if (program->info->num_weights && !model->has_weights)
    return fail(CUDNN_COMPILE_USAGE_ERROR, "%s has no weights yet: set them first", program->info->name);
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
  if (!stream) stream = CU_STREAM_PER_THREAD; /* cuDNN would take NULL for the legacy stream */
#endif
  const Band *band = NULL;
  CUstreamCaptureStatus capture;
  TRY(choose_band(program, arguments->params, &band));
  TRY(DRIVER(cuStreamIsCapturing(stream, &capture)));
  const int is_captured = capture != CU_STREAM_CAPTURE_STATUS_NONE;
  TRY(check_scalars(program->info, arguments->scalars, is_captured));

  TRY(choose_binding(model, band, stream, arguments->workspace));
  Binding *binding = model->bindings;
  const Status status = fill_binding(model, binding, arguments);
  if (status) {
    drop_binding(&model->bindings);
    return status;
  }
  for (int i = 0; i < binding->num_segments; ++i)
    TRY(launch_segment(model, &binding->segments[i], stream, is_captured));
  return CUDNN_COMPILE_SUCCESS;
}
