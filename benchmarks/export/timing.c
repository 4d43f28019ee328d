/* Compiled into the export that is timed, so that no Python lies between its calls. */

#include "exported_plan.h"

cudnn_compile_status exported_plan_repeat(exported_plan *plan, const cudnn_compile_arguments *arguments,
                                          struct CUstream_st *stream, int count) {
  cudnn_compile_status status = CUDNN_COMPILE_SUCCESS;
  for (int i = 0; i < count && !status; ++i) status = exported_plan_run(plan, arguments, stream);
  return status;
}
