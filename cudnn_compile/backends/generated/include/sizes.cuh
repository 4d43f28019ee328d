// Defines `name()`, which gives the int parameter at that position of the kernel `entry`. Every device function is
// inlined into the kernel, so each can read a size by its PTX name, as cheaply as the kernel itself does.
// Without `const`, the compiler takes each call for another value, and repeats every division by it.
#define SIZE_PARAMETER(name, entry, position)                               \
  __attribute__((const)) INLINE int name() {                                \
    int size;                                                               \
    asm("ld.param.s32 %0, [" #entry "_param_" #position "];" : "=r"(size)); \
    return size;                                                            \
  }
