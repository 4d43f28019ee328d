/* ---- Whether the arguments of a call fit the plan. */

static Status choose_band(const Program *program, const int64_t *params, const Band **band) {
  const cudnn_compile_info *info = program->info;
  *band = program->bands;
  if (!info->num_params) return CUDNN_COMPILE_SUCCESS;
  for (int i = 0; i < info->num_params; ++i) {
    const cudnn_compile_param *param = &info->params[i];
    if (!params) return fail(CUDNN_COMPILE_USAGE_ERROR, "the parameter %s has no value", param->name);
    if (params[i] < param->lowest || params[i] > param->highest)
      return fail(CUDNN_COMPILE_USAGE_ERROR, "%s is %" PRId64 ", but its range is %" PRId64 " to %" PRId64, param->name,
                  params[i], param->lowest, param->highest);
  }
  const char *requirement = program->formulas->unmet_requirement(params);
  const int index = requirement ? -1 : program->formulas->band_at(params);
  if (index >= 0) {
    *band += index;
    return CUDNN_COMPILE_SUCCESS;
  }
  if (requirement) fail(CUDNN_COMPILE_USAGE_ERROR, "the graph requires %s, but has", requirement);
  else fail(CUDNN_COMPILE_USAGE_ERROR, "none of the plan's bands has");
  for (int i = 0; i < info->num_params; ++i) explain("%s %s=%" PRId64, i ? "," : "", info->params[i].name, params[i]);
  return CUDNN_COMPILE_USAGE_ERROR;
}

static Status check_scalars(const cudnn_compile_info *info, const cudnn_compile_value *values, int is_captured) {
  for (int i = 0; i < info->num_scalars; ++i) {
    const char *name = info->scalars[i].name;
    const Type *type = &TYPES[info->scalars[i].type];
    if (!values) return fail(CUDNN_COMPILE_USAGE_ERROR, "host scalar `%s` has no value", name);
    if (is_captured)
      return fail(CUDNN_COMPILE_USAGE_ERROR,
                  "a CUDA graph would freeze the host scalar `%s`: to capture this plan, make it a one-element device "
                  "tensor in place of `is_pass_by_value`", name);
    if (!type->fraction_bits && (values[i].integer < type->lowest || values[i].integer > type->highest))
      return fail(CUDNN_COMPILE_USAGE_ERROR, "host scalar `%s` is %s, which cannot hold %" PRId64, name, type->name,
                  values[i].integer);
  }
  return CUDNN_COMPILE_SUCCESS;
}

/* The three strings for "%s%s%s" that name a slot. The workspace's name is empty. */
#define QUOTED(name) (*(name) ? "`" : "the workspace"), (name), (*(name) ? "`" : "")

static Status check_address(const Slot *slot, CUdeviceptr address) {
  if (!address) return fail(CUDNN_COMPILE_USAGE_ERROR, "no memory was given for %s%s%s", QUOTED(slot->name));
  if (address % slot->alignment == 0) return CUDNN_COMPILE_SUCCESS;
  return fail(CUDNN_COMPILE_USAGE_ERROR, "%s%s%s has an alignment of %" PRIu64 " bytes, but the plan takes %zu",
              QUOTED(slot->name), (uint64_t)(address & (~address + 1)), slot->alignment);
}

/* How far the tensor reaches into a period of so many bytes. */
static int64_t reach_in(const cudnn_compile_tensor *tensor, int64_t period) {
  int64_t reach = TYPES[tensor->type].bytes;
  for (int axis = 0; axis < tensor->rank; ++axis) {
    const int64_t step = tensor->stride[axis] * TYPES[tensor->type].bytes;
    if (step % period) reach += (tensor->dim[axis] - 1) * step;
  }
  return reach;
}

/* Whether two tensors keep to separate parts of a period that is one of the first's strides, as column slices of one
 * matrix do. The second starts `distance` bytes after the first. */
static int interleave(const cudnn_compile_tensor *first, const cudnn_compile_tensor *second, int64_t distance) {
  for (int axis = 0; axis < first->rank; ++axis) {
    const int64_t period = first->stride[axis] * TYPES[first->type].bytes;
    if (first->dim[axis] == 1 || !period) continue;
    const int64_t phase = (distance % period + period) % period;
    if (reach_in(first, period) <= phase && phase <= period - reach_in(second, period)) return 1;
  }
  return 0;
}

/* The two slots' spans overlap. That is allowed for an output and its alias, and where their elements do not. */
static Status check_overlap(const Program *program, const Values *values, int output, int other) {
  const cudnn_compile_tensor written = tensor_in(&program->slots[output], values->computed);
  const cudnn_compile_tensor near = tensor_in(&program->slots[other], values->computed);
  const int64_t distance = (int64_t)(values->addresses[other] - values->addresses[output]);
  if ((written.alias == other && !distance) || interleave(&written, &near, distance) ||
      interleave(&near, &written, -distance))
    return CUDNN_COMPILE_SUCCESS;
  fail(CUDNN_COMPILE_USAGE_ERROR, "%s%s%s overlaps %s%s%s in memory", QUOTED(written.name), QUOTED(near.name));
  if (!near.is_output && written.alias != other && output != workspace_slot(program) && other < workspace_slot(program))
    explain("; to work in place, declare `alias: %s` on it", near.name);
  return CUDNN_COMPILE_USAGE_ERROR;
}

/* Refuses a slot that shares memory with another, if either is written. `ends` has where each slot's memory ends. */
static Status check_overlaps_of(const Program *program, const Values *values, const CUdeviceptr *ends, int slot) {
  const CUdeviceptr *starts = values->addresses;
  for (int other = 0; other < program->num_slots; ++other) {
    if (starts[other] >= ends[slot] || ends[other] <= starts[slot] || other == slot) continue;
    if (program->slots[slot].is_output) TRY(check_overlap(program, values, slot, other));
    else if (program->slots[other].is_output) TRY(check_overlap(program, values, other, slot));
  }
  return CUDNN_COMPILE_SUCCESS;
}
