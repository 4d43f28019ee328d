/* ---- cuDNN's plans. */

/* The little of cudnn.h that is needed, since that header wants the CUDA runtime's too. */
#ifndef CUDNN_H_
typedef struct cudnnContext *cudnnHandle_t;
typedef void *cudnnBackendDescriptor_t;
typedef int cudnnStatus_t, cudnnBackendDescriptorType_t, cudnnBackendAttributeName_t, cudnnBackendAttributeType_t;
enum {
${cudnn_enums}
};
#ifdef __cplusplus
} /* the namespace */
extern "C" {
#endif
size_t cudnnGetVersion(void);
const char *cudnnGetErrorString(cudnnStatus_t status);
void cudnnGetLastErrorString(char *message, size_t max_size);
cudnnStatus_t cudnnCreate(cudnnHandle_t *handle);
cudnnStatus_t cudnnDestroy(cudnnHandle_t handle);
cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, CUstream stream);
cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, cudnnBackendDescriptor_t *descriptor);
cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor);
cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count, const void *values);
cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor);
cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan, cudnnBackendDescriptor_t pack);
#ifdef __cplusplus
}
namespace {
#endif
#endif

static Status check_cudnn_call(cudnnStatus_t status, const char *call) {
  if (!status) return CUDNN_COMPILE_SUCCESS;
  char reason[1024] = "";
  cudnnGetLastErrorString(reason, sizeof reason);
  fail(CUDNN_COMPILE_DEVICE_ERROR, "%.*s failed: %s", (int)strcspn(call, "("), call, cudnnGetErrorString(status));
  if (reason[0]) explain(" (%s)", reason);
  return CUDNN_COMPILE_DEVICE_ERROR;
}
#define CUDNN(call) check_cudnn_call(call, #call)

static Status check_cudnn_version(const cudnn_compile_info *info) {
  const size_t number = cudnnGetVersion();
  char version[64];
  snprintf(version, sizeof version, "%zu.%zu.%zu", number / 10000, number / 100 % 100, number % 100);
  if (!strcmp(version, info->cudnn_version)) return CUDNN_COMPILE_SUCCESS;
  return fail(CUDNN_COMPILE_PLAN_ERROR, "%s was made for %s with cuDNN %s, but this process has cuDNN %s; " REBUILD,
              info->name, info->device, info->cudnn_version, version);
}

static Status open_cudnn(Cudnn *cudnn) {
  cudnnHandle_t handle;
  TRY(CUDNN(cudnnCreate(&handle)));
  cudnn->handle = handle;
  return CUDNN_COMPILE_SUCCESS;
}

static void close_cudnn(Cudnn *cudnn) {
  if (cudnn->handle) cudnnDestroy(cudnn->handle);
}

static void destroy_descriptor(void **descriptor) {
  if (*descriptor) cudnnBackendDestroyDescriptor(*descriptor);
  *descriptor = NULL;
}

/* The caller destroys the descriptor that this or the next function makes, even after a failure. */
static Status deserialize(Cudnn *cudnn, const Code *code, void **plan) {
  TRY(CUDNN(cudnnBackendCreateDescriptor(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, plan)));
  TRY(CUDNN(cudnnBackendSetAttribute(*plan, CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, CUDNN_TYPE_CHAR,
                                     (int64_t)code->image_bytes, code->image)));
  TRY(CUDNN(cudnnBackendSetAttribute(*plan, CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, 1, &cudnn->handle)));
  return CUDNN(cudnnBackendFinalize(*plan));
}

/* `pointers` has one for each of the launch's uids, and then the workspace. */
static Status make_variant_pack(const Launch *launch, void *const *pointers, void **pack) {
  const int count = launch->num_arguments - 1;
  TRY(CUDNN(cudnnBackendCreateDescriptor(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, pack)));
  TRY(CUDNN(cudnnBackendSetAttribute(*pack, CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, count,
                                     launch->uids)));
  TRY(CUDNN(cudnnBackendSetAttribute(*pack, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, count,
                                     pointers)));
  TRY(CUDNN(cudnnBackendSetAttribute(*pack, CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, 1,
                                     pointers + count)));
  return CUDNN(cudnnBackendFinalize(*pack));
}

static Status execute_with_cudnn(Cudnn *cudnn, void *plan, void *pack, CUstream stream) {
  if (stream != cudnn->stream) {
    TRY(CUDNN(cudnnSetStream(cudnn->handle, stream)));
    cudnn->stream = stream;
  }
  return CUDNN(cudnnBackendExecute(cudnn->handle, plan, pack));
}
