/* ---- Checking the machine, and putting code on its GPU. */

static Status check_driver_version(const Program *program) {
  int version;
  TRY(DRIVER(cuDriverGetVersion(&version)));
  const int needed = atoi(program->nvrtc_version); /* a driver loads the cubins of any minor version of its CUDA */
  if (needed <= version / 1000) return CUDNN_COMPILE_SUCCESS;
  return fail(CUDNN_COMPILE_PLAN_ERROR,
              "%s is too new for the driver: code from NVRTC %s needs a driver for CUDA %d, and this one is for CUDA "
              "%d.%d; upgrade the driver, or " REBUILD " --no-cache",
              program->info->name, program->nvrtc_version, needed, version / 1000, version % 1000 / 10);
}

/* Finds the model's GPU, and refuses one that the plan was not made for. */
static Status check_machine(Model *model, int ordinal) {
  const cudnn_compile_info *info = model->program->info;
  const CUresult started = cuInit(0);
  if (started)
    return fail(CUDNN_COMPILE_INSTALLATION_ERROR, "the NVIDIA driver found no usable GPU (%s)", name_of_error(started));
  int count, major, minor, multiprocessors;
  TRY(DRIVER(cuDeviceGetCount(&count)));
  if (ordinal < 0 || ordinal >= count)
    return fail(CUDNN_COMPILE_INSTALLATION_ERROR, "there is no GPU %d: %d are visible", ordinal, count);

  char name[256], found[320];
  TRY(DRIVER(cuDeviceGet(&model->device, ordinal)));
  TRY(DRIVER(cuDeviceGetName(name, sizeof name, model->device)));
  TRY(DRIVER(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, model->device)));
  TRY(DRIVER(cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, model->device)));
  TRY(DRIVER(cuDeviceGetAttribute(&multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, model->device)));
  snprintf(found, sizeof found, "%s (sm_%d, %d SMs)", name, 10 * major + minor, multiprocessors);
  if (strcmp(found, info->device))
    return fail(CUDNN_COMPILE_PLAN_ERROR, "%s was made for %s, but GPU %d is %s; " REBUILD, info->name, info->device,
                ordinal, found);
  model->has_dependent_launch = major >= 9;
  if (info->cudnn_version) TRY(check_cudnn_version(info));
  return model->program->nvrtc_version ? check_driver_version(model->program) : CUDNN_COMPILE_SUCCESS;
}

static Status load_kernel(const Code *code, Loaded *loaded) {
  CUmodule module;
  TRY(DRIVER(cuModuleLoadData(&module, code->image)));
  loaded->module = module;
  TRY(DRIVER(cuModuleGetFunction(&loaded->function, module, code->entry)));
  for (int i = 0; i < code->num_attributes; ++i)
    TRY(DRIVER(cuFuncSetAttribute(loaded->function, code->attributes[i].name, code->attributes[i].value)));
  return CUDNN_COMPILE_SUCCESS;
}

/* Adds the launches' code to `by_code`, where it is not there yet. */
static Status load_launches(Model *model, const Launch *launches, int count, Loaded *by_code) {
  for (int i = 0; i < count; ++i) {
    const Code *code = &model->program->codes[launches[i].code];
    Loaded *loaded = &by_code[launches[i].code];
    if (loaded->module || loaded->execution) continue;
    TRY(code->entry ? load_kernel(code, loaded) : deserialize(&model->cudnn, code, &loaded->execution));
  }
  return CUDNN_COMPILE_SUCCESS;
}

/* The GPU must have finished with the code. */
static void unload(const Program *program, Loaded *by_code) {
  for (int i = 0; by_code && i < program->num_codes; ++i) {
    if (by_code[i].module) cuModuleUnload(by_code[i].module);
    destroy_descriptor(&by_code[i].execution);
  }
  free(by_code);
}
