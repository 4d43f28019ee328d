"""Traces a function with AOTAutograd, and runs its translated forward and backward graphs through the reference."""

from functools import partial

import numpy as np
import torch
from functorch.compile import aot_function, make_boxed_func, min_cut_rematerialization_partition
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from cudnn_compile.dtypes import DType
from cudnn_compile.importing.aten import graphs
from cudnn_compile.importing.aten.calls import our_dtype
from cudnn_compile.importing.aten.complex_numbers import rewrite_complex
from cudnn_compile.importing.aten.converters import decompositions
from cudnn_compile.importing.aten.joint import rewrite_joint
from cudnn_compile.importing.aten.sizes import Sizes
from cudnn_compile.importing.builder import Builder
from cudnn_compile.importing.values import Value, constant, empty
from tests.importing.running import run


def as_array(tensor):
    raw = (
        tensor.detach()
        .cpu()
        .clone(memory_format=torch.contiguous_format)
        .as_strided([tensor.numel()], [1])
        .view(torch.uint8)
    )
    return raw.numpy().view(our_dtype(tensor.dtype).array_name).reshape(tuple(tensor.shape))


def as_tensor(array, example, device):
    """With the example's strides, unless they overlap. There is no array if it has no elements."""
    if array is None:
        return torch.empty(example.shape, dtype=example.dtype, device=device)
    tensor = torch.from_numpy(np.array(array).reshape(-1).view(np.uint8)).view(example.dtype).reshape(example.shape)
    return torch.empty_like(tensor.new_empty_strided(example.shape, example.stride()), device=device).copy_(tensor)


def translate(module):
    """Inputs and outputs are named by their positions."""
    builder, inputs = Builder(), {}
    for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
        example = node.meta["val"]
        if example.dtype is torch.uint64:  # the generator's state, which PyTorch's attention saves
            inputs[node] = None
        elif example.numel():
            inputs[node] = builder.input(f"in_{position}", example.shape, our_dtype(example.dtype))
        else:
            inputs[node] = empty(example.shape, our_dtype(example.dtype))
    for node in module.graph.find_nodes(op="get_attr"):
        if isinstance(stored := getattr(module, node.target), torch.Tensor):
            with torch._subclasses.fake_tensor.unset_fake_temporarily():
                inputs[node] = constant(as_array(stored))
    seed = builder.input("seed", [1], DType.INT64)
    builder.output("seed_copy", seed)  # so that there is an output
    for position, result in enumerate(graphs.convert(module.graph, inputs, builder, Sizes(), seed)):
        if isinstance(result, Value) and result.size:
            builder.output(f"out_{position}", result)
    return builder.finish()


def compiled(module, examples, documents=None):
    """One pass, as AOTAutograd calls it. Its graph is added to `documents`."""
    rewrite_complex(module)
    imported = translate(module)
    results = [node and node.meta["val"] for node in module.graph.output_node().args[0]]
    if documents is not None:
        documents.append(imported.document)

    def call(*tensors):
        given = {
            f"in_{position}": as_array(tensor)
            for position, tensor in enumerate(tensors)
            if f"in_{position}" in imported.inputs
        }
        given["seed"] = as_array(torch.randint(2**62, [1]))
        given = {name: array.reshape(array.shape or 1) for name, array in given.items()}
        arrays = dict(zip(imported.outputs, run(imported, given), strict=True))
        return [
            example if example is None else as_tensor(arrays.get(f"out_{position}"), example, tensors[0].device)
            for position, example in enumerate(results)
        ]

    return make_boxed_func(call)


def partition(joint, *arguments, **options):
    rewrite_joint(joint)
    return min_cut_rematerialization_partition(joint, *arguments, **options)


def traced(function, documents=None):
    compiler = partial(compiled, documents=documents)
    return aot_function(function, compiler, partition_fn=partition, decompositions=decompositions())


def run_untraceable(function, *inputs):
    """The translation's results, for a function that the CPU cannot run."""
    examples = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in inputs]
    module = make_fx(lambda *x: pytree.tree_leaves(function(*x)), decompositions(), "fake")(*examples)
    return compiled(module, examples)(list(inputs))


def assert_near(actual, expected, tolerance):
    """By the norm of each tensor's error. Integers must be equal."""
    for number, pair in enumerate(zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True)):
        ours, theirs = (each.detach().cpu().double() for each in pair)
        assert ours.shape == theirs.shape, number
        assert (ours - theirs).norm() <= tolerance * pair[1].is_floating_point() * theirs.norm(), number


def with_gradients(function, inputs):
    """The results, and the gradients of a random sum of them with respect to the inputs that are floats."""
    inputs = [x.detach().clone().requires_grad_(x.is_floating_point()) for x in inputs]
    results, generator = pytree.tree_leaves(function(*inputs)), torch.Generator().manual_seed(0)
    total = sum((y * torch.randn(y.shape, generator=generator).to(y.device)).sum() for y in results)
    return results, torch.autograd.grad(total, [x for x in inputs if x.requires_grad])


def assert_same_gradients(function, *inputs):
    """Returns the graphs of the two passes."""
    documents = []
    actual, expected = with_gradients(traced(function, documents), inputs), with_gradients(function, inputs)
    assert [y.dtype for y in actual[0]] == [y.dtype for y in expected[0]]
    assert_near(actual, expected, 0.02 if inputs[0].dtype is torch.bfloat16 else 1e-5)
    return documents


def tags_in(documents):
    """With the mode in place of POINTWISE."""
    nodes = [node for document in documents for node in document["nodes"]]
    return {node["mode" if node["tag"] == "POINTWISE" else "tag"] for node in nodes}
