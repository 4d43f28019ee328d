/* ---- What a plan holds on one GPU. */

#define REBUILD "compile the plan here, and export it again: cudnn-compile compile PLAN -o DIR"

typedef struct {
  struct cudnnContext *handle;
  CUstream stream; /* the one that the handle is set to */
} Cudnn;

/* A `Code` on the GPU: a kernel, or cuDNN's execution plan. */
typedef struct {
  CUmodule module;
  CUfunction function;
  void *execution;
} Loaded;

/* The memory of a weight, or of a buffer that is computed from weights. */
typedef struct {
  CUdeviceptr address;    /* 0 if it is not held */
  CUdeviceptr allocation; /* 0 if the memory is the caller's */
} Held;

struct Binding;

typedef struct {
  const Program *program;
  pthread_mutex_t lock;
  CUdevice device;
  CUcontext context;
  CUstreamCaptureMode callers_capture_mode;
  int has_dependent_launch, has_weights;
  CUstream own_stream; /* for the weights */
  Cudnn cudnn;
  Loaded *loaded;           /* by code */
  Held *held;               /* by slot */
  struct Binding *bindings; /* the latest first */
} Model;

/* Takes the lock and makes the context current, until `leave`. In the relaxed mode, this thread may allocate, load and
 * free without breaking any thread's stream capture. */
static Status enter(Model *model) {
  if (!model) return fail(CUDNN_COMPILE_USAGE_ERROR, "`plan` is NULL");
  TRY(DRIVER(cuCtxPushCurrent(model->context)));
  pthread_mutex_lock(&model->lock);
  model->callers_capture_mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  cuThreadExchangeStreamCaptureMode(&model->callers_capture_mode);
  return CUDNN_COMPILE_SUCCESS;
}

static Status leave(Model *model, Status status) {
  CUcontext popped;
  cuThreadExchangeStreamCaptureMode(&model->callers_capture_mode);
  pthread_mutex_unlock(&model->lock);
  cuCtxPopCurrent(&popped);
  return status;
}

/* The driver waits for the GPU before it frees memory. cuCtxSynchronize would break other threads' captures. */
static Status wait_until_idle(void) {
  CUdeviceptr memory;
  if (cuMemAlloc(&memory, 1)) return DRIVER(cuCtxSynchronize());
  return DRIVER(cuMemFree(memory));
}
