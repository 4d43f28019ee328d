"""An operator with no translation.

It is in no test module, since pytest imports those under a second name, and to define it again frees the first one.
"""

import torch


@torch.library.custom_op("cudnn_compile_tests::foreign", mutates_args=())
def foreign(x: torch.Tensor) -> torch.Tensor:
    return x.cos()


foreign.register_fake(lambda x: x.cos())
foreign.register_autograd(
    lambda ctx, dy: -dy * ctx.saved_tensors[0].sin(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
