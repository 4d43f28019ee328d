/* ---- No launch of this plan is cuDNN's. These take the place of the functions that would link with it. */

#define UNREAD __attribute__((unused))

static Status not_linked(void) { return fail(CUDNN_COMPILE_PLAN_ERROR, "this export has no code to call cuDNN"); }

static Status check_cudnn_version(UNREAD const cudnn_compile_info *info) { return not_linked(); }

static Status open_cudnn(UNREAD Cudnn *cudnn) { return not_linked(); }

static void close_cudnn(UNREAD Cudnn *cudnn) {}

static void destroy_descriptor(UNREAD void **descriptor) {}

static Status deserialize(UNREAD Cudnn *cudnn, UNREAD const Code *code, UNREAD void **plan) { return not_linked(); }

static Status make_variant_pack(UNREAD const Launch *launch, UNREAD void *const *pointers, UNREAD void **pack) {
  return not_linked();
}

static Status execute_with_cudnn(UNREAD Cudnn *cudnn, UNREAD void *plan, UNREAD void *pack, UNREAD CUstream stream) {
  return not_linked();
}
