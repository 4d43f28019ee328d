"""Puts one operator in the place of a formula in Dynamo's graph, so that its gradient is one operator too.

`importing/recognizing/` comes too late for that: after autograd, the backward pass reads the formula's intermediates.
What is left of a formula has no reader, and is dropped later.
"""

from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph

from cudnn_compile.dynamo.formulas import attention, gelu, norms, shared_heads


def replace(graph: Graph) -> None:
    with unset_fake_temporarily():
        gelu.replace(graph)
        norms.replace(graph)
    attention.replace(graph)
    shared_heads.replace(graph)
