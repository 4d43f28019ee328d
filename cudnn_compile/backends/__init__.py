"""What can run a region: cuDNN, and generated kernels."""
