"""Compares the backend with eager PyTorch."""

import copy

import torch
from torch.utils import _pytree as pytree

from cudnn_compile.dynamo import backend, reports


def compiled(function, dynamic=None, **options):
    options = {"fallback": False, "effort": "heuristic", **options}
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic, options=options)


def assert_close(actual, expected, tolerance=1e-4):
    """The strides too, on the axes where they matter."""
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    for ours, theirs in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        if isinstance(ours, torch.Tensor) and ours.numel():
            assert ours.squeeze().stride() == theirs.squeeze().stride()


def assert_as_eager(function, *inputs, ours=None, tolerance=1e-4, **options):
    """The results, and what becomes of the inputs."""
    their_inputs = copy.deepcopy(inputs)
    results = (compiled(function, **options) if ours is None else ours)(*inputs)
    assert_close((results, inputs), (function(*their_inputs), their_inputs), tolerance)
    return results


def assert_same_gradients(function, *inputs, ours=None, tolerance=1e-4, **options):
    leaves = [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]
    leaves += function.parameters() if isinstance(function, torch.nn.Module) else []
    actual, expected = (compiled(function, **options) if ours is None else ours)(*inputs), function(*inputs)
    weights = torch.randn_like(expected)
    results = [(y, torch.autograd.grad(y, leaves, weights)) for y in (actual, expected)]
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@torch.no_grad()
def assert_decodes_in_the_persistent_kernel(decoder, device):
    theirs, ours = copy.deepcopy(decoder), compiled(decoder, engines=["persistent"])
    for step in range(10):
        inputs = torch.randn(2, 1, 32, device=device), torch.tensor([step], device=device)
        assert_close((ours(*inputs), decoder.state_dict()), (theirs(*inputs), theirs.state_dict()))
    assert all(plan.content.has_runs for plan in reports()[-1].plans)


def only_graph():
    (report,) = reports()
    (document,) = report.graphs
    return document


def tags_in(document):
    return [node["tag"] for node in document["nodes"]]
