"""The pydantic models of a graph file. A node's model is built from its op's declaration.

Every field may be unset or null, so that the good keys of a faulty entry can still be used; `required` names the
ones that must be given.
"""

import dataclasses
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, create_model

from cudnn_compile import ops
from cudnn_compile.ir import Shape
from cudnn_compile.ops.base import Ranges
from cudnn_compile.ops.windows import Reals
from cudnn_compile.spec import values as v


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)
    required: ClassVar[tuple[str, ...]] = ()


def _key(description: str) -> Any:
    return Field(default=None, description=description)


class GraphModel(Model):
    """A graph of GPU operations. Tags, ports, attributes and enum values are cudnn-frontend's."""

    required = ("nodes", "outputs")

    name: v.GraphName | None = _key("Names the plan file. The default is this file's stem.")
    params: Annotated[dict[v.ParameterName, v.Parameter], v.AsMapping] | None = _key(
        "Named integers for the expressions in dims, strides, values and attributes. `--set NAME=VALUE` overrides one."
    )
    ranges: Annotated[dict[v.ParameterName, v.Bounds], v.AsMapping] | None = _key(
        "`[least, most]` for the `params` that vary at run time. One plan serves them all, and is tuned most for the "
        "values under `params`."
    )
    requires: Annotated[list[v.Comparison], v.AsList] | None = _key(
        "Comparisons that `params` must satisfy, such as `T <= 512`. Any other setting is an error."
    )
    sweep: Annotated[dict[v.ParameterName, Annotated[list[v.FixedInteger], v.AsList]], v.AsMapping] | None = _key(
        "Lists of values for some of `params`. `validate` checks every combination, and `cache build` compiles them."
    )
    io_data_type: v.DataType | None = _key("The default type of inputs and outputs.")
    intermediate_data_type: v.DataType | None = _key(
        "The default type of virtual tensors: `io_data_type` if that is a float of 16 bits or more, else FLOAT."
    )
    compute_data_type: v.DataType | None = _key(
        "The default type of the nodes' arithmetic: FLOAT, or DOUBLE if `io_data_type` is."
    )
    allow_tf32: v.Flag | None = _key("Allows TF32 and other engines that lower precision. Off by default.")
    deterministic: v.Flag | None = _key("Allows only engines that give the same bits on every run. Off by default.")
    max_workspace: v.ByteCount | None = _key("The most workspace that the plan may use, in bytes.")
    tensors: Annotated[Any, v.AsMapping] | None = _key("The tensors by name. Only inputs and scalars need an entry.")
    blocks: Annotated[Any, v.AsMapping] | None = _key("Subgraphs by name. A node with `block` makes copies of one.")
    nodes: Annotated[Any, v.AsList] | None = _key("The operations, in any order.")
    outputs: Annotated[list[v.Name], v.AsList] | None = _key("The tensors that the graph returns.")


class TensorModel(Model):
    """An input if no node writes it, an output if `outputs` lists it, and otherwise virtual."""

    dim: v.Integers | None = _key("The size of each axis: an integer, or arithmetic over `params`.")
    stride: v.Integers | None = _key("The step of each axis, in elements. Strides of size-1 axes never matter.")
    layout: v.Layout | None = _key(
        "Packed strides by name, in place of `stride`. Inputs default to row_major; column_major swaps the last two "
        "axes; channels_last puts axis 1 innermost."
    )
    data_type: v.DataType | None = _key("The element type, in place of the graph's default.")
    alignment: v.Integer | None = _key("What the tensor's address is a multiple of, in bytes; 16 by default.")
    uid: v.Integer | None = _key("A number that identifies the tensor, as in cudnn-frontend.")
    value: v.Scalar | None = _key(
        "Makes the tensor a constant scalar: a number, or arithmetic over `params` such as `1 / sqrt(D)`."
    )
    is_pass_by_value: v.Flag | None = _key("Makes the tensor a host scalar, given at each call; FLOAT by default.")
    alias: v.Name | None = _key(
        "On an output: an input whose memory it may share. The result is as if every input were read first."
    )
    weight: v.Flag | None = _key(
        "On an input: it does not change between calls, so `with_weights` can load it and prepare it once."
    )


class NodeModel(Model):
    """The keys that every node has. The ports are read apart from the rest, since a faulty node still has wiring."""

    tag: Any = _key("The node type.")
    name: v.Name | None = _key("Names the node in messages and plans. The default is its tag and a count.")
    compute_data_type: v.DataType | None = _key("The type of this node's arithmetic, in place of the graph's.")
    inputs: Annotated[Any, v.AsMapping] | None = _key("The tensor that each port reads.")
    outputs: Annotated[Any, v.AsMapping] | None = _key("The tensor that each port writes.")


class BlockModel(Model):
    """A subgraph. Each copy has its own tensors and nodes, and may also read the graph's tensors."""

    required = ("nodes",)

    inputs: Annotated[list[v.Name], v.AsList] | None = _key("The tensors that each node that uses it must connect.")
    outputs: Annotated[list[v.Name], v.AsList] | None = _key("The results that such a node may connect, or carry.")
    params: Annotated[dict[v.ParameterName, v.Integer], v.AsMapping] | None = _key(
        "Its own parameters, with the defaults that a node's `params` override. A default may be an expression."
    )
    tensors: Annotated[Any, v.AsMapping] | None = _key(
        "Each copy's own tensors, such as its weights. One with an `alias` is an output of the graph."
    )
    nodes: Annotated[Any, v.AsList] | None = _key("The operations, in any order. They may use other blocks.")


class BlockNodeModel(Model):
    """One copy of a block, or `repeat` copies in a row."""

    required = ("block",)

    block: v.Name | None = _key("The block to copy, in place of a `tag`.")
    name: v.Name | None = _key(
        "A copy's tensors are NAME.TENSOR, or NAME.I.TENSOR with `repeat`. The default is the block's name and a count."
    )
    repeat: v.Integer | None = _key("The number of copies: an integer, or arithmetic over `params`.")
    first_index: v.Integer | None = _key("With `repeat`, the I of the first copy; 0 by default.")
    carry: Annotated[dict[v.Name, v.Name], v.AsMapping] | None = _key(
        "`OUTPUT: INPUT` feeds that output of each copy to that input of the next."
    )
    params: Annotated[dict[v.ParameterName, v.Integer], v.AsMapping] | None = _key(
        "Values of parameters inside the copies: integers, or arithmetic over the parameters outside."
    )
    inputs: Annotated[Any, v.AsMapping] | None = _key("The tensor that each of the block's inputs reads.")
    outputs: Annotated[Any, v.AsMapping] | None = _key("The tensor that each output of the last copy writes.")


class Attribute(NamedTuple):
    """`kind` is `int`, `float`, `bool`, `Shape`, `Reals`, `Ranges` or a tuple of choices."""

    kind: Any
    description: str
    default: Any = None
    is_shorthand: bool = False


@cache
def attributes(tag: str) -> Mapping[str, Attribute]:
    op = ops.by_tag()[tag]
    fields = {field.name: _attribute(field.type, field.default) for field in dataclasses.fields(op)}
    return fields | {name: _attribute(hint, None)._replace(is_shorthand=True) for name, hint in op.shorthands.items()}


def _attribute(hint: Any, default: Any) -> Attribute:
    kind, description, *choices = get_args(hint)
    if choices:
        kind = choices[0]
    elif get_origin(kind) is Literal:
        kind = get_args(kind)
    elif type(None) in get_args(kind):
        kind = get_args(kind)[0]
    return Attribute(kind, description, default)


@cache
def node_model(tag: str) -> type[NodeModel]:
    readers: dict[Any, Any] = {int: v.Integer, float: v.Real, bool: v.Flag, Ranges: v.Ranges}
    readers |= {Shape: v.Integers, Reals: v.Reals}
    fields: dict[str, Any] = {}
    for name, attribute in attributes(tag).items():
        kind = attribute.kind
        hint = readers.get(kind) or Annotated[str, *v.choice({word: word for word in kind})]
        fields[name] = hint | None, _key(attribute.description)
    model = create_model(tag, __base__=NodeModel, __doc__=ops.by_tag()[tag].__doc__, **fields)
    model.required = tuple(name for name, each in attributes(tag).items() if each.default is dataclasses.MISSING)
    return model
