"""Repeated layers become blocks, and every input, weight and output keeps its name."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from cudnn_compile import spec
from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import indexing, layers
from cudnn_compile.importing.blocks import with_blocks
from cudnn_compile.importing.builder import Builder
from cudnn_compile.importing.values import constant
from tests.importing.running import run

X = np.random.default_rng(0).standard_normal((2, 4)).astype(np.float32)


def model(modes, *, is_labelled=True, is_anonymous=False, has_caches=False, returns=(), stack="net.layers."):
    """A residual layer for each mode. Each makes the same mask from the input `x`."""
    builder, rng = Builder(), np.random.default_rng(1)
    hidden = first = builder.input("x", X.shape, DType.FLOAT)
    for index, mode in enumerate(modes):

        def named(value, name, index=index):
            builder.label(value, f"{stack}{index}.{name}" if is_labelled else "op")
            return value

        weight = builder.weight(f"w{index}" if is_anonymous else f"{stack}{index}.fc.weight", rng.random((4, 4), "f"))
        bias = builder.weight(f"{stack}{index}.fc.bias", rng.random(4, "f"))
        active = named(ew.pointwise(mode, named(layers.linear(hidden, weight, bias), "fc.linear")), "act")
        if has_caches:
            cache = builder.state(f"{stack}{index}.cache", np.ones((3, 4), "f"))
            updated = named(indexing.put(cache, constant([2, 0]), active, 0), "put")
            builder.output(f"{stack}{index}.cache.updated", updated, alias=f"{stack}{index}.cache")
            active = named(indexing.take(updated, constant([1, 0]), 0), "take")
        hidden = named(ew.add(hidden, ew.where(named(ew.gt(first, 0), "gt"), active, 0)), "add")
        if index in returns:
            builder.output(f"hidden.{index}", hidden)
    builder.output("y", ew.neg(hidden))
    return builder.finish()


def uses(imported):
    """The nodes that use a block, having checked that the graph is the flat one."""
    document = with_blocks(imported.document, imported.places)
    flat, folded = spec.load(imported.document), spec.load(document)
    for role in ("input", "output"):
        assert {(t.name, t.dim, t.alias) for t in folded.having(role)} == {
            (t.name, t.dim, t.alias) for t in flat.having(role)
        }
    assert spec.GraphFile(document).check() == []
    expected = run(imported, {"x": X})
    imported.document.update(document)
    np.testing.assert_equal(run(imported, {"x": X}), expected)
    return [node for node in document["nodes"] if "block" in node]


def test_equal_layers_are_one_node():
    for options in ({}, {"is_labelled": False}, {"has_caches": True}):
        (node,) = uses(model(["TANH_FWD"] * 4, **options))
        assert (node["name"], node["repeat"], list(node["carry"].values())) == ("net.layers", 4, ["x"])


def test_a_layer_that_differs_stays_outside():
    (node,) = uses(model(["SIN", "TANH_FWD", "TANH_FWD"]))
    assert (node["first_index"], node["repeat"]) == (1, 2)


def test_weights_with_names_of_their_own_are_passed_to_each_copy():
    found = uses(model(["TANH_FWD"] * 3, is_anonymous=True))
    assert [node["name"] for node in found] == ["net.layers.0", "net.layers.1", "net.layers.2"]
    assert "w2" in found[2]["inputs"].values()


def test_layers_may_have_no_name_but_their_index():
    assert [node["name"] for node in uses(model(["SIN"] * 3, stack=""))] == ["0", "1", "2"]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(["TANH_FWD", "TANH_FWD", "SIN"]), min_size=1, max_size=6),
    st.fixed_dictionaries(dict.fromkeys(["is_labelled", "is_anonymous", "has_caches"], st.booleans())),
    st.sets(st.integers(0, 5), max_size=2),
)
def test_any_stack_of_layers_keeps_its_meaning(modes, options, returns):
    uses(model(modes, returns=returns, **options))
