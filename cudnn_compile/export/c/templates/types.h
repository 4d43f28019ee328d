typedef enum cudnn_compile_status {
  CUDNN_COMPILE_SUCCESS = 0,
  CUDNN_COMPILE_USAGE_ERROR,        /* The call is wrong. Nothing was launched. */
  CUDNN_COMPILE_PLAN_ERROR,         /* The plan was made for another GPU, another cuDNN or a newer driver. */
  CUDNN_COMPILE_INSTALLATION_ERROR, /* The driver does not start, or there is no such GPU. */
  CUDNN_COMPILE_DEVICE_ERROR,       /* A call to the driver or to cuDNN failed. */
  CUDNN_COMPILE_OUT_OF_MEMORY       /* On the GPU or on the host. */
} cudnn_compile_status;

/* An INT4 tensor is passed as UINT8, two elements a byte. */
typedef enum cudnn_compile_type {
${type_names}
} cudnn_compile_type;

#define CUDNN_COMPILE_MAX_RANK 8

/* What the plan takes as one input, output or weight. */
typedef struct cudnn_compile_tensor {
  const char *name; /* in UTF-8 */
  cudnn_compile_type type;
  int rank;
  int64_t dim[CUDNN_COMPILE_MAX_RANK];
  int64_t stride[CUDNN_COMPILE_MAX_RANK]; /* in elements */
  size_t bytes;                           /* from its first element to the end of its last */
  size_t alignment;
  int is_output;
  int alias; /* the index of the input whose address this output may have, or -1 */
} cudnn_compile_tensor;

/* A weight that the caller has. */
typedef struct cudnn_compile_array {
  const char *name;
  const void *data;
  int is_on_device;
  cudnn_compile_type type;
  int rank;
  const int64_t *dim;
  const int64_t *stride; /* in elements; NULL for row-major */
} cudnn_compile_array;

/* A host scalar's value: `real` if its type is a float, and otherwise `integer`. */
typedef union cudnn_compile_value {
  double real;
  int64_t integer;
} cudnn_compile_value;

/* What one call is given. Each array is indexed by the export's enum, and may be NULL if the plan has no such thing. */
typedef struct cudnn_compile_arguments {
  void *const *tensors;               /* the device address of each input and output */
  const cudnn_compile_value *scalars; /* each host scalar */
  const int64_t *params;              /* each parameter that has a range */
  void *workspace;                    /* `workspace_bytes` of device memory, aligned to 16 bytes */
} cudnn_compile_arguments;

typedef struct cudnn_compile_scalar {
  const char *name;
  cudnn_compile_type type;
} cudnn_compile_scalar;

typedef struct cudnn_compile_param {
  const char *name;
  int64_t lowest, highest; /* both included */
} cudnn_compile_param;

typedef struct cudnn_compile_info {
  const char *name;
  const char *device;        /* the GPU model that the plan runs on */
  const char *cudnn_version; /* the cuDNN that it must be linked with, or NULL if it calls none */
  int is_verified;           /* whether a GPU has checked its results */
  size_t workspace_bytes;
  int num_tensors, num_weights, num_scalars, num_params;
  const cudnn_compile_scalar *scalars;
  const cudnn_compile_param *params;
} cudnn_compile_info;

struct CUstream_st; /* CUstream and cudaStream_t are both pointers to this. */
