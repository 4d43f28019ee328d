${signature}
 *
 * Compile ${prefix}.c as C or C++, with cuda.h on the include path, and link with: ${libraries}
 *
 * A function that fails returns the kind of its error, and ${prefix}_last_error() then has the message.
 * Several threads may call one plan at once, and take turns. Only destroy must have it to itself.
 */
#ifndef ${prefix}_header
#define ${prefix}_header

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* These types are the same in every export, so a program may include several. */
#ifndef ${types_guard}
#define ${types_guard}

${types}
#endif

${indices}

extern const cudnn_compile_info ${prefix}_info;

/* The plan on one GPU, with its weights. */
typedef struct ${prefix} ${prefix};

/* Checks that GPU `device` is the plan's model, and loads the kernels into its primary context. */
cudnn_compile_status ${prefix}_create(int device, ${prefix} **plan);

/* Takes every weight from `arrays`, by name, and computes whatever depends on them alone. Other arrays are not read.
 * One in host memory is converted, laid out and copied. One on the GPU is used where it is, and must outlive the plan.
 * It waits for the GPU. A plan that has weights needs one successful call, and takes no second. */
cudnn_compile_status ${prefix}_set_weights(${prefix} *plan, const cudnn_compile_array *arrays, size_t count);

/* A weight as the plan holds it on the GPU, to give to another plan. It lasts as long as this one.
 * It is a usage error if the plan kept only what it computed from that weight. */
cudnn_compile_status ${prefix}_get_weight(${prefix} *plan, const char *name, cudnn_compile_array *array);

/* Launches the plan on `stream`, which may be in a capture, and returns without waiting for the GPU. */
cudnn_compile_status ${prefix}_run(${prefix} *plan, const cudnn_compile_arguments *arguments,
    struct CUstream_st *stream);

/* Waits for the GPU, and frees all that the plan holds. CUDA graphs that captured it must not be launched again. */
void ${prefix}_destroy(${prefix} *plan);

/* The message of this thread's last failed call. It lasts until its next. */
const char *${prefix}_last_error(void);

/* These three need no GPU. */

/* The index of the input or output of that name, or -1. */
int ${prefix}_find_tensor(const char *name);

/* An input or output at those values of the parameters or, for NULL, with sizes that it never exceeds. */
cudnn_compile_status ${prefix}_describe_tensor(int index, const int64_t *params, cudnn_compile_tensor *tensor);

cudnn_compile_status ${prefix}_describe_weight(int index, cudnn_compile_tensor *weight);

#ifdef __cplusplus
}
#endif

#endif
