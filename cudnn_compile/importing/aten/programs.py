"""Translates an exported program: its inputs, weights, mutations and outputs, around the walk of its graph."""

import re
import warnings
from collections.abc import Hashable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputSpec
from torch.utils import _pytree as pytree

from cudnn_compile.diagnostics import UnsupportedError
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing.aten import graphs
from cudnn_compile.importing.aten.calls import array_of, our_dtype
from cudnn_compile.importing.aten.complex_numbers import rewrite_complex, take_as_pairs
from cudnn_compile.importing.aten.converters import export_decompositions
from cudnn_compile.importing.aten.sizes import Sizes, bind
from cudnn_compile.importing.builder import Builder, Imported
from cudnn_compile.importing.values import Refused, Value, constant

_STORED = {"PARAMETER", "BUFFER", "CONSTANT_TENSOR"}
_MUTATIONS = {"BUFFER_MUTATION", "PARAMETER_MUTATION", "USER_INPUT_MUTATION"}
_LITERAL = re.compile(r"lifted_tensor_\d+$")  # PyTorch's name for a `torch.tensor([...])` in the model's code
_decomposed: WeakKeyDictionary[ExportedProgram, ExportedProgram] = WeakKeyDictionary()


def translate(program: ExportedProgram, sizes: Mapping[str, int]) -> Imported:
    """The program as a graph, at these values of its dynamic sizes. A tensor X that it mutates gives `X.updated`."""
    core = _decompose(program)
    bound = bind(program, sizes)
    signature, builder = core.graph_signature, Builder()
    mutations = [spec for spec in signature.output_specs if spec.kind.name in _MUTATIONS]
    stored = {**core.constants, **program.constants, **program.state_dict}

    # Tied weights go by their first key, which is the one that a checkpoint has.
    changed = {mutation.target for mutation in mutations}
    keys = {_memory(tensor): key for key, tensor in reversed(program.state_dict.items()) if key not in changed}
    inputs: dict[torch.fx.Node, Any] = {}
    weights: dict[str, Value] = {}
    for node, spec in _placeholders(core):
        name = spec.target or node.name
        with builder.operator("input", name):
            if spec.kind.name == "USER_INPUT":
                inputs[node] = _user_input(builder, node, spec, bound)
            elif name in changed:
                inputs[node] = builder.state(name, array_of(stored.get(name)))
            elif node.users and spec.kind.name == "CONSTANT_TENSOR" and _LITERAL.search(name):
                inputs[node] = constant(array_of(stored.get(name)))
            elif node.users and spec.kind.name != "TOKEN":  # a token only orders operators that have effects
                key = keys.get(_memory(stored.get(name)), name)
                weights[key] = inputs[node] = weights.get(key) or builder.weight(key, array_of(stored.get(key)))

    results = list(zip(signature.output_specs, graphs.convert(core.graph, inputs, builder, bound), strict=True))
    returned = [result for spec, result in results if spec.kind.name in ("USER_OUTPUT", "LOSS_OUTPUT")]
    taken = {spec.target or spec.arg.name for spec in signature.input_specs}
    for name, result in zip(_output_names(program, len(returned)), returned, strict=True):
        if result is not None and result is not graphs.LOST:
            with builder.operator("output", name):
                builder.output(f"{name}.output" if name in taken else name, _as_tensor(result))
    values = {spec.target or node.name: inputs.get(node) for node, spec in _placeholders(core)}
    for spec, result in results:
        before = values[spec.target] if spec.kind.name in _MUTATIONS else None
        if before is not None and result is not graphs.LOST:
            with builder.operator("output", spec.target):
                builder.output(f"{spec.target}.updated", ew.cast(result, before.dtype), alias=spec.target)
    return builder.finish(allow_tf32=graphs.allows_tf32(core.graph))


def _decompose(program: ExportedProgram) -> ExportedProgram:
    """The program in functional core ATen. It is kept, since one program is translated at several sizes."""
    if program not in _decomposed:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # PyTorch's, about its own internals
            try:
                core = program.run_decompositions(export_decompositions())
            except Exception as error:  # PyTorch has no error type for this.
                raise UnsupportedError(
                    f"PyTorch {torch.__version__} cannot make the program functional, as when it writes a tensor that "
                    f"shares memory with another: {error}"
                ) from error
        for node, spec in _placeholders(core):
            if spec.kind.name in _STORED and node.users and node.meta["val"].is_complex():
                take_as_pairs(node)
        rewrite_complex(core.graph_module)
        _decomposed[program] = core
    return _decomposed[program]


def _placeholders(program: ExportedProgram) -> list[tuple[torch.fx.Node, InputSpec]]:
    return list(zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True))


def _user_input(builder: Builder, node: torch.fx.Node, spec: InputSpec, sizes: Sizes) -> Any:
    example = node.meta.get("val")
    if isinstance(example, torch.Tensor):
        return builder.input(node.name, sizes.of(example.shape), our_dtype(example.dtype))
    return sizes.one(example) if isinstance(example, torch.SymInt) else getattr(spec.arg, "value", None)


def _memory(tensor: Any) -> Hashable:
    """What two names of one tensor share."""
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or not tensor.data_ptr():
        return id(tensor)
    return tensor.data_ptr(), tensor.dtype, tuple(tensor.shape), tensor.stride()


def _as_tensor(result: Any) -> Value:
    if isinstance(result, Value):
        return result
    if not isinstance(result, bool | int | float):
        raise Refused(f"it is a {type(result).__name__}, not a tensor")
    return constant(result)


def _output_names(program: ExportedProgram, count: int) -> list[str]:
    """Each result's keys in what the model returns, such as `logits` or `hidden_states.0`; else `output_0`..."""
    numbered = ["output"] if count == 1 else [f"output_{position}" for position in range(count)]
    paths = _paths(program.call_spec.out_spec)
    keyed = [".".join(map(str, path)) if path and isinstance(path[0], str) else None for path in paths]
    names = [name or number for name, number in zip(keyed, numbered, strict=True)]
    return names if len(set(names)) == count else numbered


def _paths(tree: pytree.TreeSpec) -> list[tuple[Any, ...]]:
    """The keys that lead to each leaf. No container is built, since a model's own class may check what it is given."""
    if tree.is_leaf():
        return [()]
    children = tree.children()
    keys = getattr(tree.context, "_fields", tree.context)
    if isinstance(keys, list) and keys and isinstance(keys[0], list):
        keys = keys[0]  # A dataclass lists the fields that it has, and then those that are None.
    if not isinstance(keys, list | tuple) or len(keys) != len(children) or not all(isinstance(k, str) for k in keys):
        keys = range(len(children))
    return [(key, *path) for key, child in zip(keys, children, strict=True) for path in _paths(child)]
