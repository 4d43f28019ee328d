import json

import pytest

from cudnn_compile import spec

from .samples import CASES, matmul, norm, norm_backward, pointwise, rng, then_copied, typed, wgrad

ABS = pointwise("ABS", [4])
NODE = ABS["nodes"][0]
SQUARE = [4, 4]


def with_node(**keys):
    return ABS | {"nodes": [NODE, NODE | keys]}


def aliased(*aliases):
    graph = with_node(outputs={"OUT_0": "z"}) | {"outputs": ["out_0", "z"]}
    return graph | {"tensors": {"in_0": {"dim": [4]}} | dict(zip(["out_0", "z"], aliases, strict=False))}


def swept(dim, **sweep):
    return pointwise("ABS", dim, top={"params": dict.fromkeys(sweep, 2), "sweep": sweep})


ONE_FAULT = [
    ({"lr": 3}, "not-a-graph", "none of a graph's keys"),
    (ABS | {"determinstic": True}, "unknown-key", "did you mean `deterministic`"),
    (pointwise("ABS", {"shape": [4]}), "unknown-key", "did you mean `dim`"),
    (
        ABS | {"nodes": [{"tag": "POINTWISE", "mode": "ABS", "output": {}, "inputs": NODE["inputs"]}]},
        "unknown-key",
        "`outputs`",
    ),
    (ABS | {"outputs": None}, "missing-key", "`outputs` is missing"),
    (pointwise(None, [4]), "missing-key", "`mode` is missing"),
    (ABS | {"nodes": []}, "invalid-value", "empty"),
    (ABS | {"nodes": ["x"]}, "invalid-value", "expected a mapping"),
    (ABS | {"outputs": "out_0"}, "invalid-value", "`[out_0]`"),
    (ABS | {"max_workspace": -1}, "invalid-value", "0 or more"),
    (ABS | {"allow_tf32": 1}, "invalid-value", "`true` or `false`"),
    (ABS | {"io_data_type": "FLAOT"}, "invalid-value", "did you mean `FLOAT`"),
    (ABS | {"io_data_type": None}, "missing-type", "io_data_type"),
    (ABS | {"name": "../up"}, "invalid-name", "plan file"),
    (ABS | {"name": "é" * 101}, "invalid-name", "200 bytes"),
    (pointwise("ABS", [4], name="a\nb"), "invalid-name", "control"),
    (ABS | {"nodes": [NODE | {"tag": "relu"}]}, "unknown-tag", "`mode: RELU_FWD`"),
    (pointwise("RELU", [4]), "invalid-value", "did you mean `RELU_FWD`"),
    (pointwise("ADD", [4]), "missing-port", "IN_1"),
    (pointwise("ABS", [4], [4]), "unknown-port", "takes 1 input"),
    (ABS | {"nodes": [NODE | {"inputs": {"IN0": "in_0"}}]}, "unknown-port", "did you mean `IN_0`"),
    (ABS | {"nodes": [NODE | {"inputs": {"IN_0": "in_0", "in_0": "in_0"}}]}, "duplicate-key", "twice"),
    (ABS | {"nodes": [NODE | {"inputs": {"IN_0": "in0"}}]}, "undefined-tensor", "did you mean `in_0`"),
    (ABS | {"outputs": ["out0"]}, "undefined-tensor", "did you mean `out_0`"),
    (ABS | {"outputs": ["out_0", "in_0"]}, "undefined-tensor", "no node writes"),
    (ABS | {"outputs": ["out_0", "out_0"]}, "duplicate-name", "twice"),
    (then_copied(pointwise("ABS", {"dim": [4], "uid": 1}, out={"uid": 1})), "duplicate-name", "uid 1"),
    (with_node(), "multiple-writers", "pointwise_1"),
    (then_copied(ABS | {"nodes": [NODE | {"inputs": {"IN_0": "z"}}]}), "cycle", "`z` needs `out_0` needs `z`"),
    (pointwise("ABS", {}), "missing-dim", "`in_0`"),
    (pointwise("ABS", [4, 0]), "invalid-value", "[4, 0]"),
    (pointwise("ABS", []), "invalid-value", "one or more axes"),
    (pointwise("ABS", [True]), "invalid-value", "expected an integer"),
    (pointwise("ABS", [1.5]), "invalid-value", "expected an integer"),
    (pointwise("ABS", [1] * 9), "limit", "9 axes"),
    (pointwise("ABS", [2**31, 2**31]), "limit", "2^60"),
    (pointwise("ABS", {"dim": [4], "stride": [-1]}), "invalid-value", "negative"),
    (pointwise("ABS", {"dim": [4], "stride": [1, 1]}), "shape-mismatch", "[1, 1]"),
    (pointwise("ABS", {"dim": [4], "stride": [1], "layout": "NCHW"}), "conflicting-keys", "keep one"),
    (pointwise("ABS", {"dim": [4], "alignment": 12}), "invalid-value", "power of two"),
    (pointwise("ABS", {"dim": [4], "alignment": 1}), "invalid-value", "2 bytes"),
    (pointwise("ABS", [4], out=[5]), "dim-conflict", "[5], but node `pointwise_1` writes [4]"),
    (pointwise("ABS", [4], out={"value": 0}), "conflicting-keys", "a node writes it"),
    (then_copied(pointwise("ABS", [4], out={"stride": [0]})), "overlapping-strides", "axis 0"),
    (pointwise("ABS", {"value": 1, "dim": [2]}), "invalid-constant", "one element"),
    (pointwise("ABS", {"value": 1e39}), "invalid-constant", "largest"),
    (pointwise("ABS", {"value": "1e999"}), "invalid-value", "DOUBLE"),
    (pointwise("ABS", {"value": 1e-8, "data_type": "HALF"}), "invalid-constant", "round to 0"),
    (pointwise("ABS", {"value": "inf", "data_type": "FP8_E4M3"}), "invalid-constant", "448"),
    (pointwise("ABS", {"value": 128, "data_type": "INT8"}), "invalid-constant", "-128 to 127"),
    (pointwise("ABS", {"value": 0.5, "data_type": "INT32"}), "invalid-constant", "whole numbers"),
    (aliased({"alias": "z"}), "invalid-alias", "not an input"),
    (aliased({"alias": "in_0", "data_type": "FLOAT"}), "invalid-alias", "16 bytes"),
    (aliased({"alias": "in_0"}, {"alias": "in_0"}), "invalid-alias", "already shares"),
    (then_copied(pointwise("ABS", [4], out={"alias": "in_0"})), "invalid-alias", "only an output"),
    (pointwise("ADD", [4], [5]), "shape-mismatch", "[4] and IN_1 `in_1` [5]"),
    (pointwise("GEN_INDEX", [4], axis=1), "invalid-value", "rank 1"),
    (pointwise("SOFTPLUS_FWD", [4], softplus_beta=0), "invalid-value", "cannot be 0"),
    (pointwise("RELU_FWD", [4], relu_upper_clip=-1), "invalid-value", "above"),
    (pointwise("EXP", [4], compute_data_type="INT32"), "type-mismatch", "INT32"),
    (then_copied(pointwise("EXP", [4], top={"compute_data_type": "FP8_E5M2"})), "type-mismatch", "FP8_E5M2"),
    (matmul([4], SQUARE), "shape-mismatch", "rank 2"),
    (matmul([2, 4], [8, 4]), "shape-mismatch", "`dim: [4, 8]` and `layout: column_major`"),
    (matmul([2, 4, 4], [3, 4, 4]), "shape-mismatch", "batch"),
    (matmul(SQUARE, SQUARE, ports={"M_override": typed("FLOAT", [1])}), "type-mismatch", "INT32"),
    (matmul([2, 4, 4], SQUARE, ports={"N_override": [2]}), "shape-mismatch", "[2, 1, 1]"),
    (matmul(SQUARE, SQUARE, padding_value="inf", top={"io_data_type": "INT8"}), "type-mismatch", "integer"),
    (wgrad([1, 2, 4], [1, 2, 4], None), "missing-dim", "DW"),
    (wgrad([1, 2], [1, 2], [2, 2]), "shape-mismatch", "spatial"),
    (wgrad([1, 2, 4], [3, 2, 4], [2, 2, 1]), "shape-mismatch", "1 against 3"),
    (wgrad([1, 2, 4], [1, 3, 4], [2, 2, 1]), "shape-mismatch", "3 channels"),
    (wgrad([1, 3, 4], [1, 2, 4], [2, 2, 1]), "shape-mismatch", "does not divide"),
    (wgrad([1, 4, 4], [1, 3, 4], [3, 2, 1]), "shape-mismatch", "2 groups"),
    (wgrad([1, 2, 4], [1, 2, 4], [2, 2, 1], stride=[1, 1]), "shape-mismatch", "`stride`"),
    (wgrad([1, 2, 4], [1, 2, 4], [2, 2, 1], dilation=[0]), "invalid-value", "at least 1"),
    (wgrad([1, 2, 4], [1, 2, 4], [2, 2, 1], padding=[0], pre_padding=[0]), "conflicting-keys", "`padding`"),
    (norm([4, 8], [1, 7]), "shape-mismatch", "7 against 8"),
    (norm([4, 8], [1, 8], {"BIAS": [8]}), "shape-mismatch", "must be [1, 8]"),
    (norm([4, 8], [1, 8], {"EPSILON": [2]}), "shape-mismatch", "one element"),
    (norm([4, 8], [1, 8], {"EPSILON": {"value": -1}}), "invalid-value", "0 or more"),
    (norm([4, 8], [1, 8], outputs={"Y": {"data_type": "INT8"}}), "type-mismatch", "float"),
    (norm([4, 8], [1, 8], outputs={"INV_VARIANCE": None}, forward_phase="inference"), "unknown-port", "TRAINING"),
    (norm_backward([4, 7], [4, 8], [1, 8], [4, 1]), "shape-mismatch", "must be [4, 8]"),
    (norm_backward(None, [4, 8], [1, 8], [4]), "shape-mismatch", "must be [4, 1]"),
    (rng(), "missing-dim", "`dim`"),
    (rng(dim=[4], y=[5]), "dim-conflict", "[5]"),
    (rng(dim=[2**30, 2**31]), "limit", "2^60"),
    (rng(dim=[4], y={"data_type": "INT32"}), "type-mismatch", "float"),
    (rng("BERNOULLI", dim=[4]), "missing-key", "bernoulli_probability"),
    (rng("BERNOULLI", dim=[4], bernoulli_probability=1.5), "invalid-value", "0 to 1"),
    (rng(inputs={"Seed": [1]}, dim=[4]), "missing-port", "Offset"),
    (rng(inputs={"Seed": [1], "Offset": [1]}, dim=[4], seed=0), "conflicting-keys", "`seed`"),
    (rng(inputs={"Seed": [2], "Offset": [1]}, dim=[4]), "shape-mismatch", "one element"),
    (rng(inputs={"Seed": typed("FLOAT", [1]), "Offset": [1]}, dim=[4]), "type-mismatch", "INT64"),
    (pointwise("ABS", ["TT", "TT"], top={"params": {"T": 1}}), "unknown-parameter", "did you mean `T`"),
    (pointwise("ABS", ["T"], top={"params": {"T": "x"}}), "invalid-value", "`params`"),
    (pointwise("ABS", ["T"], top={"params": {"T": 1}, "sweep": {"t": [1]}}), "unknown-parameter", "`T`"),
    (swept(["T"], T=[]), "invalid-value", "no values"),
    (swept(["T - 1"], T=[4, 1, 0]), "invalid-value", "(at T=1)"),
    (swept(["4 // T"], T=[0]), "invalid-expression", "divides by zero"),
    (swept(["A", "B", "C"], **dict.fromkeys("ABC", tuple(range(1, 100)))), "limit", "100,000 points"),
    (swept([4], T=[1, 2]), "unused-parameter", "`T`"),
    (ABS | {"tensors": ABS["tensors"] | {"spare": {"dim": [1]}}}, "unused-tensor", "`spare`"),
    (with_node(outputs={"OUT_0": "z"}), "unused-node", "`z`"),
    (pointwise("ABS", [4], elu_alpha=2), "unused-attribute", "ELU_FWD"),
    (matmul(typed("FLOAT", SQUARE), SQUARE), "no-tensor-cores", "`data_type: HALF`"),
    (matmul({"dim": SQUARE, "stride": [8, 2]}, SQUARE), "forced-repack", "[8, 2]"),
    (wgrad({"dim": [1, 2, 4]}, [1, 2, 4], [2, 2, 1]), "forced-repack", "channels_last"),
    (norm([4, 8], [1, 1]), "nothing-normalized", "every axis"),
]


@pytest.mark.parametrize(
    ("graph", "code", "words"), ONE_FAULT, ids=[f"{code}: {words}" for _, code, words in ONE_FAULT]
)
def test_one_mistake_gives_one_diagnostic(graph, code, words, expect_one_fault):
    expect_one_fault(graph, code, words)


@pytest.mark.parametrize("path", sorted(CASES.glob("*.yaml")), ids=lambda path: path.stem)
def test_cases(path):
    error = json.loads(path.with_suffix(".expected.json").read_text()).get("error")
    faults = spec.GraphFile(path).check()
    assert len(faults) == bool(error)
    if error:
        assert faults[0].line in error["lines"]
        assert all(word in f"{faults[0].message} {faults[0].help}" for word in error["mentions"])


def test_independent_faults_are_all_found_at_their_places(check):
    faults = check("""\
        io_data_type: HALF
        tensors:
          a: {dim: [4, 8], data_type: flaot}
          b: {dim: [9, 2]}
          c: {dim: [4, 0]}
          a: {}
        nodes:
          - {tag: MATMULL, inputs: {A: a, B: b}, outputs: {C: lost}}
          - {tag: MATMUL, inputs: {a: a, b: b}, outputs: {C: wrong}}
          - {tag: POINTWISE, mode: ADD, inputs: {IN_0: lost, IN_1: wrong}, outputs: {OUT_0: y}}
          - tag: POINTWISE
            mode: ADD
            inputs: {IN_0: c}
            outputs: {OUT_0: z}
        outputs: [y, z]
        """)
    assert [(fault.line, fault.column, fault.code) for fault in faults] == [
        (3, 31, "invalid-value"),
        (5, 7, "invalid-value"),
        (6, 3, "duplicate-key"),
        (8, 11, "unknown-tag"),
        (9, 37, "shape-mismatch"),
        (13, 5, "missing-port"),
    ]
