// backends/generated/include/sizes.cuh in plain C++.
#define SIZE_PARAMETER(name, entry, position) \
  inline int name() { return *(const int*)kernel_arguments[position]; }
