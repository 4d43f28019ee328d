"""The forms in which the norms over channels and samples reach cuDNN, and that it has engines for them."""

import pytest

from cudnn_compile import spec
from cudnn_compile.backends.cudnn import lowering
from cudnn_compile.passes.partition import partition
from cudnn_compile.passes.simplify import simplify
from tests.lowering.graphs import layer_norm, pointwise
from tests.lowering.interpreter import attributes, views
from tests.lowering.test_binding import first_plan, with_null_driver  # noqa: F401 (a fixture)
from tests.norm_graphs import example, forward
from tests.spec.samples import one_node

ON_CUDNN = [
    *("batchnorm", "batchnorm_inference", "dbn", "dbn_weight", "genstats", "bn_finalize"),
    *("instance_norm", "instance_norm_bprop", "ada_layer_norm", "ada_layer_norm_bprop"),
]


def lowered(whole):
    (region,) = partition(simplify(whole))
    return lowering.lower(region)


@pytest.mark.parametrize("name", ON_CUDNN)
def test_each_example_is_one_engine_on_its_own_memory(name, h100, with_null_driver):  # noqa: F811
    whole = example(name)
    found = views(lowered(whole))
    for tensor in whole.having("input", "output"):
        dim, stride = found[tensor.name]
        assert dim == list(tensor.dim)
        assert [s for s, d in zip(stride, dim, strict=True) if d > 1] == [s for s in tensor.strides_over(dim) if s]
    with_null_driver(first_plan, lowered(whole).description, h100, False)  # it asserts that there is an engine


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        ({"dim": [8, 16]}, ([8, 16, 1, 1], [16, 1, 16, 16])),
        ({"dim": [8, 16, 9]}, ([8, 16, 1, 9], [144, 9, 9, 1])),
        ({"dim": [8, 16, 2, 3, 4], "layout": "channels_last"}, ([8, 16, 6, 4], [384, 1, 64, 16])),
    ],
)
def test_a_batch_norm_has_four_axes(x, expected):
    scale = [1, 16, *[1] * (len(x["dim"]) - 2)]
    assert views(lowered(spec.load(forward("BATCHNORM", x, scale))))["x"] == expected


def test_an_adaptive_norm_with_one_scale_is_a_layer_norm():
    description = lowered(spec.load(forward("ADA_LAYER_NORM", [4, 8, 16], [1, 1, 16]))).description
    assert attributes(description[-1], "OPERATION_NORM_FWD")["MODE"] == ["LAYER_NORM"]


@pytest.mark.parametrize(
    ("document", "reason"),
    [
        (forward("BATCHNORM", {"dim": [2, 8, 4], "stride": [64, 4, 1]}, [1, 8, 1]), "packed"),
        (forward("INSTANCE_NORM", [2, 8, 4], [1, 8, 1], io="DOUBLE"), "compute in FLOAT"),
        (forward("GROUP_NORM", [2, 8, 4], [1, 8, 1], groups=2), "no engine for GROUP_NORM"),
        (one_node("GENSTATS", {"X": [2, 8, 4]}, {"SUM": None, "SQ_SUM": None}), "only after a convolution"),
        (spec.to_document(example("genstats")) | {"deterministic": True}, "deterministic is set"),
    ],
)
def test_refusals(document, reason):
    with pytest.raises(lowering.Refused, match=reason):
        lowered(spec.load(document))


def test_a_norms_gradient_that_is_not_stored_is_refused():
    document = spec.to_document(layer_norm(64, 96, backward=True))
    document["tensors"] |= {"residual": {"dim": [64, 96], "data_type": "HALF"}, "sum": {"data_type": "HALF"}}
    document["nodes"].append(pointwise("ADD", ["dx", "residual"], "sum"))
    document["outputs"] = ["sum", "dscale", "dbias"]
    with pytest.raises(lowering.Refused, match="always store DX"):
        lowered(spec.load(document))
