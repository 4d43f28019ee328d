"""The work after a forward convolution or a data gradient, in the forms that cuDNN's fused engines look for."""

from dataclasses import replace

from cudnn_compile import ir
from cudnn_compile.backends.cudnn.lowering.dispatch import reform
from cudnn_compile.backends.cudnn.lowering.widening import widened
from cudnn_compile.dtypes import DType
from cudnn_compile.ops.convolution import ConvDgrad, ConvFprop
from cudnn_compile.ops.pointwise import Pointwise


@reform.register
def _(op: ConvFprop | ConvDgrad, node: ir.Node, region: ir.Graph) -> ir.Graph:
    if len(region.nodes) == 1:
        return _with_conversion(node, region)
    (name,) = node.outputs.values()
    return _residual_first(name, _widened_from(name, region))


def _with_conversion(node: ir.Node, region: ir.Graph) -> ir.Graph:
    """Moves a change of type into an IDENTITY node. Only the fusion engines convert, and they need two nodes."""
    ((port, name),) = node.outputs.items()
    result = region.tensors[name]
    if all(region.tensors[operand].dtype is result.dtype for operand in node.inputs.values()):
        return region
    wide = replace(result, name=max(region.tensors, key=len) + "'", dtype=DType.FLOAT, role="virtual")
    conversion = ir.Node(node.name, Pointwise("IDENTITY"), {"IN_0": wide.name}, {"OUT_0": name}, node.compute)
    nodes = replace(node, outputs={port: wide.name}), conversion
    return replace(region, tensors={**region.tensors, wide.name: wide}, nodes=nodes)


def _widened_from(name: str, region: ir.Graph) -> ir.Graph:
    """Makes the 16-bit virtual tensors from `name` on FLOAT, unless they must be rounded.

    The precompiled engines for a bias and an activation match FLOAT virtual tensors only.
    """
    downstream = {name}
    for node in region.nodes:
        if not downstream.isdisjoint(node.inputs.values()):
            downstream.update(node.outputs.values())
    return widened(region, downstream)


def _added_input(name: str, region: ir.Graph) -> tuple[ir.Node, str] | None:
    """If a virtual FLOAT's only reader adds one of the region's inputs to it: that ADD node, and the input."""
    tensor, readers = region.tensors[name], region.consumers[name]
    if (tensor.role, tensor.dtype, len(readers)) == ("virtual", DType.FLOAT, 1) and readers[0].op == Pointwise("ADD"):
        others = (other for other in readers[0].inputs.values() if region.tensors[other].role == "input")
        return next(((readers[0], other) for other in others), None)
    return None


def _residual_first(name: str, region: ir.Graph) -> ir.Graph:
    """Reorders `(y + bias) + residual`, as models write it, to add the residual first, as the fused engines do."""
    if not (first := _added_input(name, region)):
        return region
    add_bias, bias = first
    middle = add_bias.outputs["OUT_0"]
    if add_bias.rounds_result or not (second := _added_input(middle, region)):
        return region
    add_residual, residual = second
    if not region.tensors[bias].size < region.tensors[residual].size == region.tensors[name].size:
        return region
    swapped = {
        id(add_bias): replace(add_bias, inputs={"IN_0": name, "IN_1": residual}),
        id(add_residual): replace(add_residual, inputs={"IN_0": middle, "IN_1": bias}),
    }
    return replace(region, nodes=tuple(swapped.get(id(node), node) for node in region.nodes))
