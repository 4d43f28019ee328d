/* ---- The description of a plan and its launches, as the tables give it. */

/* A number or, below 0, one of those that are computed from the parameters. */
typedef int64_t Size;
#define COMPUTED(index) (-1 - (Size)(index))

static int64_t value_of(Size size, const int64_t *computed) { return size >= 0 ? size : computed[-1 - size]; }

typedef struct {
  const char *name;
  int bytes;
  int fraction_bits;       /* 0 unless it is a float */
  int64_t lowest, highest; /* unless it is a float */
} Type;

static const Type TYPES[] = {
${type_rows}
};

enum { KEPT = -1, UNUSED = -2 };

/* Memory with an address of its own. The slots are the inputs and outputs, the workspace, the weights, and the buffers
 * that the preparation of the weights writes, in that order. */
typedef struct {
  const char *name;
  cudnn_compile_type type;
  int rank;
  Size dim[CUDNN_COMPILE_MAX_RANK], stride[CUDNN_COMPILE_MAX_RANK];
  size_t alignment;
  int is_output, alias;
  int last_use; /* the launch of the preparation after which it is let go, or KEPT, or UNUSED */
} Slot;

typedef struct {
  int slot; /* -1 for the null pointer */
  Size offset;
} Place;
#define NOWHERE {-1, 0}

/* The arguments of cuTensorMapEncodeTiled, but for the address. */
typedef struct {
  int rank;
  Size dim[5], byte_strides[4];
  cuuint32_t box[5], steps[5];
  CUtensorMapDataType data_type;
  CUtensorMapInterleave interleave;
  CUtensorMapSwizzle swizzle;
  CUtensorMapL2promotion l2_promotion;
  CUtensorMapFloatOOBfill out_of_bounds_fill;
} TensorMap;

typedef enum { IS_ADDRESS, IS_TILED, IS_WIDE_SCALAR, IS_OWN_SCALAR, IS_CONSTANT, IS_INTEGER } ArgumentKind;

typedef struct {
  ArgumentKind kind;
  Place place;
  int64_t detail; /* the index of a tensor map or a host scalar, a constant's bits, or an integer's Size */
} Argument;
#define ADDRESS(slot, offset) {IS_ADDRESS, {slot, offset}, 0}
#define TILED(slot, offset, map) {IS_TILED, {slot, offset}, map}
#define WIDE_SCALAR(index) {IS_WIDE_SCALAR, NOWHERE, index}
#define OWN_SCALAR(index) {IS_OWN_SCALAR, NOWHERE, index}
#define CONSTANT(bits) {IS_CONSTANT, NOWHERE, (int64_t)bits}
#define INTEGER(size) {IS_INTEGER, NOWHERE, size}

typedef struct {
  CUfunction_attribute name;
  int value;
} Attribute;

/* A kernel in its cubin or, with no `entry`, cuDNN's serialized plan. */
typedef struct {
  const char *entry;
  const char *image;
  size_t image_bytes; /* with a final zero */
  int num_attributes;
  const Attribute *attributes;
} Code;

/* cuDNN's has `uids` in place of a grid. Its arguments are one for each uid, and then its workspace. */
typedef struct {
  int code;
  Size grid;
  unsigned block, shared_bytes;
  int num_arguments;
  const Argument *arguments;
  const int64_t *uids;
  Place copy_to, copy_from; /* if it only copies: it is left out where these are one address */
} Launch;

/* The launches of a call, for some of the parameters' values. A plan without ranges has one band. */
typedef struct {
  int num_launches;
  const Launch *launches;
} Band;

/* A plan without ranges has none of these. */
typedef struct {
  int num_computed;
  const int64_t *largest; /* what each computed size never exceeds */
  void (*compute)(const int64_t *params, int64_t *computed);
  const char *(*unmet_requirement)(const int64_t *params);
  int (*band_at)(const int64_t *params);
} Formulas;

typedef struct {
  const cudnn_compile_info *info;
  const char *nvrtc_version; /* NULL if there is no generated kernel */
  int num_slots, num_codes, num_bands, num_preparing;
  const Formulas *formulas;
  const Slot *slots;
  const Code *codes;
  const Band *bands;
  const Launch *preparing; /* the launches that run once */
  const TensorMap *maps;
} Program;

static int workspace_slot(const Program *program) { return program->info->num_tensors; }

static int first_weight_slot(const Program *program) { return workspace_slot(program) + 1; }

static int find_slot(const Program *program, const char *name, int first, int count) {
  for (int slot = first; name && slot < first + count; ++slot)
    if (!strcmp(program->slots[slot].name, name)) return slot;
  return -1;
}

static cudnn_compile_tensor tensor_in(const Slot *slot, const int64_t *computed) {
  cudnn_compile_tensor tensor;
  memset(&tensor, 0, sizeof tensor);
  int64_t span = 1;
  for (int axis = 0; axis < slot->rank; ++axis) {
    tensor.dim[axis] = value_of(slot->dim[axis], computed);
    tensor.stride[axis] = value_of(slot->stride[axis], computed);
    span += (tensor.dim[axis] - 1) * tensor.stride[axis];
  }
  tensor.name = slot->name;
  tensor.type = slot->type;
  tensor.rank = slot->rank;
  tensor.bytes = (size_t)(span * TYPES[slot->type].bytes);
  tensor.alignment = slot->alignment;
  tensor.is_output = slot->is_output;
  tensor.alias = slot->alias;
  return tensor;
}
