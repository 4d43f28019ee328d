"""Mistakes in blocks, and their limits."""

import pytest

from cudnn_compile import spec
from cudnn_compile.diagnostics import GraphError
from cudnn_compile.spec import limits

from .block_samples import LAYER, LAYERS, block_of, nested, op, stack, use

FIRST = {"first": {"dim": [4]}}
W = LAYER["tensors"]


def with_nodes(*nodes):
    return stack({"nodes": list(nodes), "tensors": {}})


ONE_FAULT = [
    (stack(node={"block": "layr"}), "unknown-block", "did you mean `layer`"),
    (stack(node={"block": ["layer"]}), "invalid-value", "expected a name"),
    (stack(node={"tag": "MATMUL"}), "conflicting-keys", "both `tag` and `block`"),
    (stack(nodes=[use("layer", "first", "last", repeats=2, carry={"y": "x"})]), "unknown-key", "did you mean `repeat`"),
    (stack(node={"repeat": "L - 4"}), "invalid-value", "`repeat` is -1"),
    (stack(node={"repeat": 1.5}), "invalid-value", "an integer"),
    (stack(node={"repeat": "LL"}), "unknown-parameter", "did you mean `L`"),
    (stack(node={"repeat": "1 // (L - 3)"}), "invalid-expression", "divides by zero"),
    (stack(node={"first_index": -1}), "invalid-value", "0 or more"),
    (stack(node={"repeat": 0, "carry": None}), "undefined-tensor", "no copy writes"),
    (stack(node={"repeat": None}), "unused-attribute", "without `repeat`"),
    (stack(node={"inputs": {"X": "first"}}), "unknown-port", "did you mean `x`"),
    (stack(node={"inputs": {}}), "missing-port", "lack x"),
    (stack(node={"inputs": ["first"]}), "invalid-value", "a mapping"),
    (stack(node={"inputs": {"x": "frist"}}), "undefined-tensor", "node `layers`: `frist`"),
    (stack(node={"outputs": {"z": "last"}}), "unknown-port", "its outputs are y"),
    (stack(node={"carry": {"x": "y"}}), "unknown-port", "write `y: x`"),
    (stack(node={"carry": {"h": "x"}}), "unknown-port", "`h` is not one of the outputs"),
    (stack(node={"carry": {"y": "w"}}), "unknown-port", "`w` is not one of the inputs"),
    (stack({"outputs": ["y", "h"]}, {"carry": {"y": "x", "h": "x"}}), "conflicting-keys", "already feeds"),
    (stack(node={"params": {"HH": 1}}), "unknown-parameter", "did you mean `H`"),
    (stack(node={"params": {"H": "Q"}}), "unknown-parameter", "`Q`"),
    (stack({"params": {"H": "Q"}}), "unknown-parameter", "copy `layers.0`: `Q`"),
    (stack({"tensors": {"w": {"dim": ["Q"]}}}), "unknown-parameter", "copy `layers.0`: `Q`"),
    (stack(params={"H": "four", "L": 3}), "invalid-value", "`params`"),
    (stack(params={"H": "2 * L", "L": 3}), "invalid-value", "an expression where it is used"),
    (stack(blocks=[LAYER]), "invalid-value", "a mapping"),
    (stack(blocks={"layer": 3}), "invalid-value", "a mapping"),
    (stack({"nodes": []}), "invalid-value", "does nothing"),
    (stack({"nodes": None}), "missing-key", "`nodes`"),
    (stack({"inputs": ["x", "x"]}), "duplicate-name", "listed twice"),
    (stack({"outputs": ["y", "z"]}), "undefined-tensor", "its output `z`"),
    (stack({"outputs": ["y", "x"]}), "undefined-tensor", "IDENTITY"),
    (with_nodes(op("ABS", "x", out="y"), op("ABS", "y", out="x")), "multiple-writers", "an input of the block"),
    (with_nodes(op("ABS", "x", out="y"), op("NEG", "x", out="y")), "multiple-writers", "layers.0.pointwise_2"),
    (with_nodes(op("ABS", "x", out="hidden"), op("ABS", "hiden", out="y")), "undefined-tensor", "mean `hidden`"),
    (with_nodes(op("ABS", "x", out="y") | {"tag": "POINTWIZE"}), "unknown-tag", "of block `layer`"),
    (with_nodes(op("ABS", "x", out="h", name="a"), op("ABS", "h", out="y", name="a")), "duplicate-name", "`a`"),
    (with_nodes(op("ABS", "y", out="h"), op("ADD", "h", "x", out="y")), "cycle", "layers.0"),
    (with_nodes(op("ABS", "x", out="y"), op("ABS", "x", out="spare")), "unused-node", "layers."),
    (with_nodes(op("ABS", "x", out="y", elu_alpha=2)), "unused-attribute", "layers.0"),
    (with_nodes(use("layer")), "recursive-block", "`layer` uses `layer`"),
    (stack(blocks={"layer": block_of(use("b")), "b": block_of(use("layer"))}), "recursive-block", "uses `b` uses"),
    (stack({"tensors": {"w": {"dim": [5]}}}), "shape-mismatch", "layers.0.pointwise_1"),
    (stack({"tensors": {"w": {"dim": [4], "uid": 1}}}), "duplicate-name", "tensor `layers.1.w`"),
    (stack({"tensors": W | {"x": {"dim": [5]}}}, {"repeat": 1}), "conflicting-keys", "other entry says [4]"),
    (stack({"tensors": W | {"y": {"dim": [5]}}}), "dim-conflict", "layers.0.y"),
    (stack({"tensors": W | {"h": {"alias": "ww"}}}), "undefined-tensor", "did you mean `w`"),
    (stack({"tensors": W | {"spare": {"dim": [1]}}}), "unused-tensor", "layers.0.spare"),
    (stack(blocks={"layer": LAYER, "spare": LAYER}), "unused-block", "`spare`"),
    (stack(tensors=FIRST | {"layers.1.w": {"dim": [4]}}), "duplicate-name", "tensor named `layers.1.w`"),
    (stack(nodes=[LAYERS, LAYERS | {"outputs": {}}]), "duplicate-name", "copy named `layers.0`"),
    (stack(nodes=[LAYERS, op("ABS", "last", out="z", name="layers.0.pointwise_1")]), "duplicate-name", "node named"),
    (stack(nodes=[op("ABS", "first", out="last"), LAYERS]), "multiple-writers", "node `layers`: `last`"),
    (stack(outputs=["last", "layers.3.h"]), "undefined-tensor", "`layers.3.h`"),
    (stack(outputs=["last", "layers.2.y"]), "undefined-tensor", "connected to `last`"),
    (stack(nodes=[LAYERS, op("ABS", "layers.1.x", out="z")]), "undefined-tensor", "connected to `layers.0.y`"),
    (stack(node={"carry": None}), "unused-node", "no output depends on its first copy"),
    (stack(sweep={"L": [1, -1, -2]}), "invalid-value", "(at L=-1)"),
]


@pytest.mark.parametrize(
    ("graph", "code", "words"), ONE_FAULT, ids=[f"{code}: {words}" for _, code, words in ONE_FAULT]
)
def test_one_mistake_gives_one_diagnostic(graph, code, words, expect_one_fault):
    expect_one_fault(graph, code, words)


def test_a_fault_is_at_its_line_with_the_first_copy_that_met_it(check):
    faults = check("""\
        io_data_type: HALF
        tensors:
          first: {dim: [2]}
          last: {alignment: 32}
        blocks:
          double:
            inputs: [x]
            outputs: [y]
            tensors:
              w: {dim: [4]}
            nodes:
              - {tag: CONCATENATE, axis: 0, inputs: [x, x], outputs: {Y: y}}
              - {tag: POINTWISE, mode: ADD, inputs: {IN_0: y, IN_1: w}, outputs: {OUT_0: z}}
          copy:
            inputs: [x]
            outputs: [y]
            tensors:
              y: {dim: [3]}
            nodes:
              - {tag: POINTWISE, mode: ABS, inputs: {IN_0: x}, outputs: {OUT_0: y}}
        nodes:
          - {block: double, name: grow, repeat: 5, carry: {y: x}, inputs: {x: first}}
          - {block: copy, name: end, inputs: {x: first}, outputs: {y: last}}
        outputs: [last, grow.4.z]
        """)
    assert [(fault.line, fault.code) for fault in faults] == [(13, "shape-mismatch"), (18, "dim-conflict")]
    assert "node `grow.1.pointwise_1`" in faults[0].message
    assert "tensor `last` (`y` in `end`)" in faults[1].message


PAST_A_LIMIT = [
    (stack(node={"repeat": 50_001}), "100,000 nodes"),
    (stack(node={"repeat": 2**63 - 1, "first_index": 2**63 - 1}), "100,000 nodes"),
    (nested(8, repeat=1000, carry={"y": "x"}), "100,000 nodes"),
    (nested(16, width=10), "100,000 nodes"),
    (nested(17), "16 levels"),
    (nested(2000), "16 levels"),
    (stack({"tensors": {f"w{i}": {"dim": [1]} for i in range(1000)}}, {"repeat": 2000}), "2,000,000 values"),
    (stack(node={"name": "n" * 250}), "256 characters"),
]


@pytest.mark.parametrize(("graph", "words"), PAST_A_LIMIT, ids=[words for _, words in PAST_A_LIMIT])
def test_past_a_limit_nothing_is_expanded(graph, words):
    file = spec.GraphFile(graph)
    (fault,) = file.check()
    assert fault.code == "limit" and words in fault.message
    assert len(file.node_places) == 1


def test_a_sweep_is_measured_by_its_flat_graphs():
    sweep = {"H": list(range(1, 101))}
    file = spec.GraphFile(stack(sweep=sweep, params={"H": 4, "L": 20_000}))
    assert file.sweep == {}
    with pytest.raises(GraphError, match="over all points"):
        spec.load(stack(sweep=sweep | {"L": [1, 20_000]}))


def test_setting_a_repeat_can_take_a_sweep_past_its_limit(monkeypatch):
    monkeypatch.setattr(limits, "SWEEP_NODES", 100)
    file = spec.GraphFile(stack(sweep={"H": [1, 2, 3]}))
    assert file.check() == []
    assert [fault.code for fault in file.check({"L": 20})] == ["limit"]
