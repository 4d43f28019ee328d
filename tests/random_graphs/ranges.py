"""Random graphs with `ranges`: graphs of fixed sizes in which some of those sizes have become parameters."""

import copy
import random

from cudnn_compile import GraphError, spec
from cudnn_compile.sizes.samples import corners, distinct, towards

_SIZE_ATTRIBUTES = {"RESHAPE": ("dim", "stride"), "RNG": ("dim", "stride"), "SLICE": ("slices",)}


def _expression(size, params, multiples):
    if isinstance(size, list):
        return [_expression(each, params, multiples) for each in size]
    for name, value in params.items():
        if size == value:
            return name
        if multiples and isinstance(size, int) and size > 0 and size % value == 0:
            return f"{_expression(size // value, {k: v for k, v in params.items() if k != name}, True)} * {name}"
    return size


def _strides(old_dim, old_stride, dim):
    """Expressions that keep the order of the axes, and the gaps between them."""
    stride, step, old_step = [0] * len(dim), "1", 1
    for axis in sorted(range(len(dim)), key=lambda axis: (old_stride[axis], old_dim[axis])):
        if old_stride[axis]:
            stride[axis] = f"{step} + {max(old_stride[axis] - old_step, 0)}"
            step, old_step = f"({stride[axis]}) * ({dim[axis]})", old_stride[axis] * old_dim[axis]
    return stride


def _with_parameters(document, fixed, params, multiples):
    document = copy.deepcopy(document)
    for name, entry in document["tensors"].items():
        old_dim = fixed.tensors[name].dim if name in fixed.tensors else ()
        dim = _expression(list(old_dim), params, multiples)
        if "dim" in entry and old_dim:
            entry["dim"] = dim
        if "stride" in entry and dim != list(old_dim):
            entry["stride"] = _strides(old_dim, entry["stride"], dim)
    for node in document["nodes"]:
        for key in set(_SIZE_ATTRIBUTES.get(node["tag"], ())) & node.keys():
            node[key] = _expression(node[key], params, multiples)
    return document


def with_ranges(document, seed):
    """The graph with one or two of its inputs' sizes varying around their values. None if none was found to."""
    rng, fixed = random.Random(seed), spec.load(document)
    sizes = sorted({size for tensor in fixed.having("input") for size in tensor.dim if size > 1})
    for _ in range(12 if sizes else 0):
        chosen = sorted(rng.sample(sizes, min(len(sizes), rng.choice([1, 1, 2]))), reverse=True)
        params = dict(zip("TB", chosen, strict=False))
        ranges = {
            name: [rng.choice([1, 1, 1, rng.randint(1, value)]), value + rng.choice([0, 1, rng.randint(0, value)])]
            for name, value in params.items()
        }
        if any(node["tag"] == "SDPA_BWD" for node in document["nodes"]):  # with one key, dQ is only rounding noise
            ranges = {name: [max(low, 2), high] for name, (low, high) in ranges.items()}
        candidate = {
            **_with_parameters(document, fixed, params, rng.random() < 0.5),
            "params": params,
            "ranges": ranges,
        }
        try:
            if spec.load(candidate).band:
                return candidate
        except GraphError:
            continue
    return None


def settings_to_try(band, seed, count=2):
    """The band's corners, and so many random settings."""
    rng = random.Random(seed)
    goals = ({each.name: rng.randint(each.low, each.high) for each in band.ranges} for _ in range(count))
    return distinct([*corners(band), *(towards(band, band.typical, goal) for goal in goals)])
