${signature}
 *
 * First comes the runtime, which is the same for every plan, and then this plan's tables.
 */
#include "${prefix}.h"

#include <cuda.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if CUDA_VERSION < 12030
#error "cuda.h must be that of CUDA 12.3 or later"
#endif

#ifdef __cplusplus
namespace { /* Another release's export, in the same program, may define these types otherwise. */
#endif

${runtime}
/* ---- This plan's tables. */

#include "${prefix}.inc"

${tables}

#ifdef __cplusplus
}
#endif

/* ---- What the header declares. */

const cudnn_compile_info ${prefix}_info = ${info};

cudnn_compile_status ${prefix}_create(int device, ${prefix} **plan) {
  if (!plan) return fail(CUDNN_COMPILE_USAGE_ERROR, "`plan` is NULL");
  Model *model = NULL;
  const Status status = create_model(&PROGRAM, device, &model);
  *plan = (${prefix} *)model;
  return status;
}

cudnn_compile_status ${prefix}_set_weights(${prefix} *plan, const cudnn_compile_array *arrays, size_t count) {
  Model *model = (Model *)plan;
  TRY(enter(model));
  return leave(model, set_weights(model, arrays, count));
}

cudnn_compile_status ${prefix}_get_weight(${prefix} *plan, const char *name, cudnn_compile_array *array) {
  Model *model = (Model *)plan;
  TRY(enter(model));
  return leave(model, get_weight(model, name, array));
}

cudnn_compile_status ${prefix}_run(${prefix} *plan, const cudnn_compile_arguments *arguments, CUstream stream) {
  Model *model = (Model *)plan;
  TRY(enter(model));
  return leave(model, run_call(model, arguments, stream));
}

void ${prefix}_destroy(${prefix} *plan) { destroy_model((Model *)plan); }

const char *${prefix}_last_error(void) { return error_message; }

int ${prefix}_find_tensor(const char *name) { return find_slot(&PROGRAM, name, 0, PROGRAM.info->num_tensors); }

cudnn_compile_status ${prefix}_describe_tensor(int index, const int64_t *params, cudnn_compile_tensor *tensor) {
  return describe_tensor(&PROGRAM, index, params, tensor);
}

cudnn_compile_status ${prefix}_describe_weight(int index, cudnn_compile_tensor *weight) {
  return describe_weight(&PROGRAM, index, weight);
}
