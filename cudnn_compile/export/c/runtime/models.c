/* ---- Creating, describing and destroying a plan. */

static void destroy_model(Model *model) {
  if (!model) return;
  if (model->context) {
    /* If the driver is gone, as at the program's exit, its calls fail and the host's memory is freed all the same. */
    char earlier_message[sizeof error_message];
    memcpy(earlier_message, error_message, sizeof error_message);
    const int has_entered = !enter(model);
    if (has_entered) wait_until_idle();
    while (model->bindings) drop_binding(&model->bindings);
    unload(model->program, model->loaded);
    let_go_of_all(model);
    close_cudnn(&model->cudnn);
    if (model->own_stream) cuStreamDestroy(model->own_stream);
    if (has_entered) leave(model, CUDNN_COMPILE_SUCCESS);
    cuDevicePrimaryCtxRelease(model->device);
    memcpy(error_message, earlier_message, sizeof error_message);
  }
  pthread_mutex_destroy(&model->lock);
  free(model->held);
  free(model);
}

static Status load_calls(Model *model) {
  const Program *program = model->program;
  TRY(ALLOCATE(model->held, Held, program->num_slots));
  TRY(ALLOCATE(model->loaded, Loaded, program->num_codes));
  if (program->info->cudnn_version) TRY(open_cudnn(&model->cudnn));
  for (const Band *band = program->bands; band < program->bands + program->num_bands; ++band)
    TRY(load_launches(model, band->launches, band->num_launches, model->loaded));
  return CUDNN_COMPILE_SUCCESS;
}

static Status open_model(Model *model, int ordinal) {
  CUcontext context;
  TRY(check_machine(model, ordinal));
  TRY(DRIVER(cuDevicePrimaryCtxRetain(&context, model->device)));
  model->context = context;
  TRY(enter(model));
  return leave(model, load_calls(model));
}

static Status create_model(const Program *program, int ordinal, Model **created) {
  Model *model = (Model *)calloc(1, sizeof(Model));
  TRY(check_allocated(model));
  model->program = program;
  pthread_mutex_init(&model->lock, NULL);
  const Status status = open_model(model, ordinal);
  if (status) destroy_model(model);
  else *created = model;
  return status;
}

static Status check_index(int index, int count, const char *kind, const cudnn_compile_tensor *tensor) {
  if (!tensor) return fail(CUDNN_COMPILE_USAGE_ERROR, "`%s` is NULL", kind);
  if (index >= 0 && index < count) return CUDNN_COMPILE_SUCCESS;
  return fail(CUDNN_COMPILE_USAGE_ERROR, "there is no %s %d: the plan has %d", kind, index, count);
}

static Status describe_tensor(const Program *program, int index, const int64_t *params, cudnn_compile_tensor *tensor) {
  const cudnn_compile_info *info = program->info;
  TRY(check_index(index, info->num_tensors, "tensor", tensor));
  if (!params || !info->num_params) {
    *tensor = tensor_in(&program->slots[index], program->formulas->largest);
    return CUDNN_COMPILE_SUCCESS;
  }
  const Band *band;
  int64_t *computed;
  TRY(choose_band(program, params, &band));
  TRY(ALLOCATE(computed, int64_t, program->formulas->num_computed));
  program->formulas->compute(params, computed);
  *tensor = tensor_in(&program->slots[index], computed);
  free(computed);
  return CUDNN_COMPILE_SUCCESS;
}

static Status describe_weight(const Program *program, int index, cudnn_compile_tensor *weight) {
  TRY(check_index(index, program->info->num_weights, "weight", weight));
  *weight = tensor_in(&program->slots[first_weight_slot(program) + index], NULL);
  return CUDNN_COMPILE_SUCCESS;
}
