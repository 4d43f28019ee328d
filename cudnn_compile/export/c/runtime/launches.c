/* ---- One launch, whose arguments follow those of the calls. */

/* All that a launch's arguments are made from. */
typedef struct {
  CUdeviceptr *addresses; /* by slot */
  cudnn_compile_value *scalars;
  int64_t *params, *computed;
} Values;

typedef struct {
  cuuint64_t dim[5], byte_strides[4];
  unsigned char encoded[sizeof(CUtensorMap)]; /* the driver copies it, so it needs no alignment here */
} EncodedMap;

typedef struct {
  const Launch *launch;
  const Loaded *loaded;
  uint64_t *words;  /* by argument: its value or, for a tensor map, its address */
  void **pointers;  /* by argument: what the driver or cuDNN is given */
  EncodedMap *maps; /* one for each argument that is a tensor map */
  void *variant_pack;
  unsigned grid;
  int is_filled, is_left_out;
  CUgraphNode node;
  int is_node_stale;
} Prepared;

static CUdeviceptr address_of(Place place, const Values *values) {
  return place.slot < 0 ? 0 : values->addresses[place.slot] + (CUdeviceptr)value_of(place.offset, values->computed);
}

/* A host scalar in its own type. Every host that CUDA runs on is little-endian, so a value is the start of its word. */
static uint64_t narrowed(cudnn_compile_value value, cudnn_compile_type type) {
  uint64_t word = 0;
  if (type == CUDNN_COMPILE_FLOAT) {
    const float real = (float)value.real;
    memcpy(&word, &real, sizeof real);
  } else if (type == CUDNN_COMPILE_INT32) {
    const int32_t integer = (int32_t)value.integer;
    memcpy(&word, &integer, sizeof integer);
  } else {
    memcpy(&word, &value, sizeof word);
  }
  return word;
}

static uint64_t word_of(const Program *program, const Argument *argument, const Values *values) {
  const int64_t detail = argument->detail;
  switch (argument->kind) {
    case IS_WIDE_SCALAR: return (uint64_t)values->scalars[detail].integer; /* a double's bits too */
    case IS_OWN_SCALAR: return narrowed(values->scalars[detail], program->info->scalars[detail].type);
    case IS_CONSTANT: return (uint64_t)detail;
    case IS_INTEGER: return (uint32_t)value_of(detail, values->computed);
    default: return address_of(argument->place, values);
  }
}

/* Returns whether any of the sizes has changed. */
static int update_sizes(cuuint64_t *held, const Size *sizes, int count, const int64_t *computed) {
  int has_changed = 0;
  for (int i = 0; i < count; ++i) {
    const cuuint64_t value = (cuuint64_t)value_of(sizes[i], computed);
    has_changed |= held[i] != value;
    held[i] = value;
  }
  return has_changed;
}

static Status encode_map(const TensorMap *map, uint64_t address, EncodedMap *held) {
  CUtensorMap encoded __attribute__((aligned(128)));
  TRY(DRIVER(cuTensorMapEncodeTiled(&encoded, map->data_type, (cuuint32_t)map->rank, (void *)(uintptr_t)address,
                                    held->dim, held->byte_strides, map->box, map->steps, map->interleave, map->swizzle,
                                    map->l2_promotion, map->out_of_bounds_fill)));
  memcpy(held->encoded, &encoded, sizeof encoded);
  return CUDNN_COMPILE_SUCCESS;
}

/* `prepared` must be zeroed. The caller closes it, even after a failure. */
static Status open_launch(Prepared *prepared, const Launch *launch, const Loaded *by_code) {
  prepared->launch = launch;
  prepared->loaded = &by_code[launch->code];
  int num_maps = 0;
  for (int i = 0; i < launch->num_arguments; ++i) num_maps += launch->arguments[i].kind == IS_TILED;
  if (num_maps) TRY(ALLOCATE(prepared->maps, EncodedMap, num_maps));
  TRY(ALLOCATE(prepared->words, uint64_t, launch->num_arguments));
  return ALLOCATE(prepared->pointers, void *, launch->num_arguments);
}

static void close_launch(Prepared *prepared) {
  destroy_descriptor(&prepared->variant_pack);
  free(prepared->words);
  free(prepared->pointers);
  free(prepared->maps);
}

/* Brings the launch up to date, and says whether that took any change. */
static Status fill_launch(const Program *program, Prepared *prepared, const Values *values, int *has_changed) {
  const Launch *launch = prepared->launch;
  const unsigned grid = (unsigned)value_of(launch->grid, values->computed);
  *has_changed = !prepared->is_filled || grid != prepared->grid;
  prepared->grid = grid;
  prepared->is_left_out =
      launch->copy_to.slot >= 0 && address_of(launch->copy_to, values) == address_of(launch->copy_from, values);

  EncodedMap *held = prepared->maps;
  for (int i = 0; i < launch->num_arguments; ++i) {
    const Argument *argument = &launch->arguments[i];
    const uint64_t word = word_of(program, argument, values);
    int differs = !prepared->is_filled || word != prepared->words[i];
    prepared->words[i] = word;
    if (argument->kind == IS_TILED) {
      const TensorMap *map = &program->maps[argument->detail];
      differs |= update_sizes(held->dim, map->dim, map->rank, values->computed);
      differs |= update_sizes(held->byte_strides, map->byte_strides, map->rank - 1, values->computed);
      if (differs) TRY(encode_map(map, word, held));
      prepared->pointers[i] = held++->encoded;
    } else if (launch->uids && argument->kind == IS_ADDRESS) {
      prepared->pointers[i] = (void *)(uintptr_t)word;
    } else {
      prepared->pointers[i] = &prepared->words[i];
    }
    *has_changed |= differs;
  }

  if (launch->uids && *has_changed) {
    destroy_descriptor(&prepared->variant_pack);
    TRY(make_variant_pack(launch, prepared->pointers, &prepared->variant_pack));
  }
  prepared->is_filled = 1;
  return CUDNN_COMPILE_SUCCESS;
}

static Status launch_kernel(const Model *model, const Prepared *prepared, CUstream stream) {
  CUlaunchConfig config;
  memset(&config, 0, sizeof config);
  config.gridDimX = prepared->grid;
  config.blockDimX = prepared->launch->block;
  config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1;
  config.sharedMemBytes = prepared->launch->shared_bytes;
  config.hStream = stream;

  /* Programmatic dependent launch: every generated kernel runs `griddepcontrol.wait` before it touches memory. */
  CUlaunchAttribute attribute;
  memset(&attribute, 0, sizeof attribute);
  attribute.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  attribute.value.programmaticStreamSerializationAllowed = 1;
  config.attrs = &attribute;
  config.numAttrs = model->has_dependent_launch ? 1 : 0;
  return DRIVER(cuLaunchKernelEx(&config, prepared->loaded->function, prepared->pointers, NULL));
}

static Status launch_each(Model *model, const Prepared *first, int count, CUstream stream) {
  for (const Prepared *each = first; each < first + count; ++each) {
    if (each->launch->uids) TRY(execute_with_cudnn(&model->cudnn, each->loaded->execution, each->variant_pack, stream));
    else if (!each->is_left_out) TRY(launch_kernel(model, each, stream));
  }
  return CUDNN_COMPILE_SUCCESS;
}
