/* ---- Errors: a status, and a message for the thread that got it. */

typedef cudnn_compile_status Status;

static __thread char error_message[2048];

#define TRY(call)               \
  do {                          \
    const Status tried = call;  \
    if (tried) return tried;    \
  } while (0)

__attribute__((format(printf, 2, 3))) static Status fail(Status status, const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(error_message, sizeof error_message, format, values);
  va_end(values);
  return status;
}

/* Adds to the message, as far as there is room. */
__attribute__((format(printf, 1, 2))) static void explain(const char *format, ...) {
  const size_t used = strlen(error_message);
  va_list values;
  va_start(values, format);
  vsnprintf(error_message + used, sizeof error_message - used, format, values);
  va_end(values);
}

static void explain_list(const int64_t *numbers, int count) {
  explain("[");
  for (int i = 0; i < count; ++i) explain("%s%" PRId64, i ? ", " : "", numbers[i]);
  explain("]");
}

static const char *name_of_error(CUresult result) {
  const char *name = NULL;
  return cuGetErrorName(result, &name) || !name ? "an unknown error" : name;
}

static Status check_driver_call(CUresult result, const char *call) {
  if (!result) return CUDNN_COMPILE_SUCCESS;
  const Status status = result == CUDA_ERROR_OUT_OF_MEMORY ? CUDNN_COMPILE_OUT_OF_MEMORY : CUDNN_COMPILE_DEVICE_ERROR;
  return fail(status, "%.*s failed: %s", (int)strcspn(call, "("), call, name_of_error(result));
}
#define DRIVER(call) check_driver_call(call, #call)

static Status check_allocated(const void *memory) {
  return memory ? CUDNN_COMPILE_SUCCESS : fail(CUDNN_COMPILE_OUT_OF_MEMORY, "the host is out of memory");
}

/* Points `target` to `count` zeroed values. There is one more, since calloc may give NULL for none. */
#define ALLOCATE(target, type, count) check_allocated((target) = (type *)calloc((size_t)(count) + 1, sizeof(type)))
