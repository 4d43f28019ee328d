"""The rules of docs/numbers.md hold in the reference, and in a plan however its graph is cut."""

import random

import numpy as np
import pytest

from cudnn_compile import compiler, reference, spec
from cudnn_compile.dtypes import DType
from cudnn_compile.passes.partition import partition, split
from tests.lowering.graphs import graph, matmul, pointwise, reduction
from tests.plans import on_machine

MOST, LEAST = 2**63 - 1, -(2**63)


def reshape(x, dim, result):
    return {"tag": "RESHAPE", "dim": list(dim), "inputs": {"X": x}, "outputs": {"Y": result}}


class Probed:
    """A random chain of arithmetic, casts and products, with outputs that show what each reader of a tensor got."""

    ROWS, COLUMNS = 4, 304  # BFLOAT16 cannot count this far

    def __init__(self, seed):
        self.rng, self.seed = random.Random(seed), seed
        self.io = self.rng.choice(["BFLOAT16", "BFLOAT16", "HALF", "FLOAT"])
        self.dim = [self.ROWS, self.COLUMNS]
        self.tensors = {"x": self.dim, "c": {"value": 0.7}, "far": {"value": self.rng.choice([10**6, 1e6])}}
        self.nodes, self.outputs, self.checks = [], [], []
        chain = ["x"]
        for _ in range(self.rng.randint(2, 4)):
            chain.append(self.link(chain))
        for probe in self.rng.sample([self.one_value, self.maximum, self.remainder], 2):
            probe(self.rng.choice(chain[1:]))
        self.graph = graph(self.tensors, *self.nodes, outputs=dict.fromkeys(self.outputs), io=self.io)

    def add(self, make, dtype=None, output=False):
        name = f"t{len(self.nodes)}"
        self.nodes.append(make(name))
        self.tensors[name] = {"data_type": dtype} if dtype else {}
        self.outputs += [name] * output
        return name

    def apply(self, mode, *operands, dtype=None, output=False, **attributes):
        return self.add(lambda name: pointwise(mode, operands, name, **attributes), dtype, output)

    def flat(self, name):
        return self.add(lambda result: reshape(name, [-1], result))

    def link(self, chain):
        kind, output = self.rng.choice(["MUL", "DIV", "ADD", "cast", "product"]), self.rng.random() < 0.2
        if kind == "cast":
            return self.apply("IDENTITY", chain[-1], dtype=self.rng.choice(["BFLOAT16", "HALF"]), output=output)
        if kind == "product" and len(chain) == 1:
            self.tensors |= {"a": [self.ROWS, 16], "b": [16, self.COLUMNS]}
            return self.add(lambda name: matmul(result=name), output=output)
        other = self.apply("MUL", self.rng.choice(chain), "c") if kind == "ADD" else "c"
        return self.apply(kind if kind != "product" else "MUL", chain[-1], other, output=output)

    def shown(self, name):
        """A FLOAT output that holds what one reader of the tensor got."""
        return self.apply("NEG", name, dtype="FLOAT", output=True)

    def one_value(self, name):
        near, far = self.shown(name), self.shown(self.flat(name))
        is_cast = any(node.get("mode") == "IDENTITY" and name in node["outputs"].values() for node in self.nodes)

        def check(results):
            np.testing.assert_array_equal(results[near].ravel(), results[far])
            if name in self.outputs:
                np.testing.assert_array_equal(-results[near], results[name])
            if is_cast:
                stored = reference.to_storage(results[near], self.graph.tensors[name].dtype)
                np.testing.assert_array_equal(results[near], stored.astype(np.float64))

        self.checks.append(check)

    def maximum(self, name):
        top = self.add(lambda result: reduction("MAX", [-1], name, result), output=self.rng.random() < 0.3)
        self.tensors[top] = self.tensors[name]  # of the same type, which therefore holds it
        hit = self.apply("CMP_EQ", name, top, output=True)
        candidates = self.apply("BINARY_SELECT", self.apply("GEN_INDEX", name, axis=-1), "far", hit)
        regrouped = self.add(lambda result: reshape(candidates, [2, 2, self.COLUMNS], result))
        first = self.add(lambda result: reduction("MIN", [-1], regrouped, result), "INT32", output=True)

        def check(results):
            assert results[hit].any(axis=1).all()
            np.testing.assert_array_equal(results[first].ravel(), results[hit].argmax(axis=1))

        self.checks.append(check)

    def remainder(self, name):
        whole = self.apply("MUL", name, "c", dtype="FLOAT", output=True)
        high = self.apply("IDENTITY", whole, dtype="BFLOAT16", output=self.rng.random() < 0.5)
        low = self.apply("SUB", whole, high, dtype="FLOAT", output=True)

        def check(results):
            nearest = reference.to_storage(results[whole].astype(np.float32), DType.BFLOAT16).astype(np.float64)
            np.testing.assert_array_equal(results[low], results[whole] - nearest)

        self.checks.append(check)

    def inputs(self):
        rng = np.random.default_rng(self.seed)
        inputs = {tensor.name: rng.normal(size=tensor.dim) for tensor in self.graph.having("input")}
        if "x" in inputs:
            inputs["x"][:, -3] = 7.3  # the largest, at an index that BFLOAT16 does not hold
        return inputs

    def check(self, results):
        stored = {name: reference.to_storage(results[name], self.graph.tensors[name].dtype) for name in results}
        for check in self.checks:
            check({name: values.astype(np.float64) for name, values in stored.items()})


def cut_at_random(seed):
    """Stands in for `partition`, and cuts each of its regions further."""
    rng = random.Random(seed)

    def further(region):
        if len(region.nodes) == 1 or rng.random() < 0.25:
            return [region]
        parts = split(region, region.nodes[: rng.randrange(1, len(region.nodes))])
        return [piece for part in parts for piece in further(part)]

    return lambda placed, **how: [piece for region in partition(placed, **how) for piece in further(region)]


@pytest.mark.parametrize("seed", range(200))
def test_the_reference_obeys_the_rules(seed):
    probed = Probed(seed)
    for rounded in (False, True)[: 1 + isinstance(probed.tensors["far"]["value"], int)]:
        probed.check(reference.evaluate(probed.graph, probed.inputs(), rounded=rounded))


def check_every_cut(seed, pools, monkeypatch, cuts, **settings):
    probed = Probed(seed)
    for way in [partition, *map(cut_at_random, range(cuts))]:
        monkeypatch.setattr(compiler, "partition", way)
        probed.check(on_machine(probed.graph, probed.inputs(), pools, **settings))


@pytest.mark.parametrize("seed", range(4))
def test_every_way_of_cutting_obeys_the_rules(seed, pools, monkeypatch):
    check_every_cut(seed, pools, monkeypatch, cuts=1)


@pytest.mark.parametrize("engines", [[], ["cudnn"]], ids=["default", "cudnn"])
@pytest.mark.parametrize("seed", range(4, 16))
def test_more_ways_of_cutting_on_a_gpu(seed, engines, gpu, pools, monkeypatch):
    check_every_cut(seed, pools, monkeypatch, cuts=2, engines=engines)


def test_a_float_product_is_rounded_before_it_is_subtracted(pools):
    """A fused multiply-add would leave the rounding error of the largest product in place of 0."""
    nodes = pointwise("MUL", "xc", "l"), reduction("MAX", [-1], "l", "top"), pointwise("SUB", ["l", "top"])
    region = graph({"x": [16, 64], "c": {"value": 0.7}}, *nodes)
    result = on_machine(region, {"x": np.random.default_rng(0).normal(size=(16, 64))}, pools)["y"]
    assert (result.max(axis=1) == 0).all()


SATURATING = {
    "POW": ([3, -3, -3, 2, -2, -1], [40, 41, 40, 62, 63, MOST], [MOST, LEAST, MOST, 2**62, LEAST, -1]),
    "MUL": ([2**32, -(2**32), 2**31, LEAST], [2**32, 2**32, 2**31, -1], [MOST, LEAST, 2**62, MOST]),
    "ADD": ([MOST, LEAST, MOST], [1, -1, LEAST], [MOST, LEAST, -1]),
    "SUB": ([LEAST, 0, -1], [1, LEAST, LEAST], [LEAST, MOST, MOST]),
    "DIV": ([LEAST, 7], [-1, -1], [MOST, -7]),
}


@pytest.mark.parametrize("mode", SATURATING)
def test_integer_arithmetic_saturates_past_64_bits(mode, pools):
    a, b, expected = SATURATING[mode]
    region, inputs = graph({"a": [len(a)], "b": [len(a)]}, pointwise(mode, "ab"), io="INT64"), {"a": a, "b": b}
    assert reference.evaluate(region, inputs)["y"].tolist() == expected
    assert on_machine(region, inputs, pools)["y"].tolist() == expected


def test_a_product_of_integers_saturates_at_the_end_of_its_sign(pools):
    rows = [[3**15] * 4, [-(3**15), 3**15, 3**15, 3**15], [3**15, 3**15, 3**15, -1], [3**15, 3**15, 3**15, 0]]
    region, expected = graph({"x": [4, 4]}, reduction("MUL", [1]), io="INT32"), [2**31 - 1, -(2**31), -(2**31), 0]
    assert reference.evaluate(region, {"x": rows})["y"].ravel().tolist() == expected
    assert on_machine(region, {"x": rows}, pools)["y"].ravel().tolist() == expected


def test_only_the_integers_that_may_overflow_are_widened():
    bytes_ = {"a": {"dim": [4, 64], "data_type": "INT8"}, "b": {"dim": [64, 4], "data_type": "INT8"}}
    nodes = [matmul(result="small"), pointwise("MUL", ["small", "small"], "large"), reshape("large", [16], "view")]
    nodes += [pointwise("ADD", ["view", "view"], "declared"), pointwise("MAX", ["declared", "view"])]
    tensors = graph({**bytes_, "declared": {"data_type": "INT32"}}, *nodes).tensors
    found = [tensors[name].dtype.name for name in ("small", "large", "view", "declared", "y")]
    assert found == ["INT32", "INT64", "INT64", "INT32", "INT32"]


def test_a_computed_length_may_be_wide(pools):
    ports = {"Q": "q", "K": "q", "V": "q", "SEQ_LEN_KV": "next"}
    attention = {"tag": "SDPA", "attn_scale_value": 1, "inputs": ports, "outputs": {"O": "y"}}
    tensors = {"q": [2, 1, 3, 4], "past": {"dim": [2], "data_type": "INT32"}, "one": {"value": 1}}
    region = graph(tensors, pointwise("ADD", ["past", "one"], "next"), attention)
    inputs = {"q": np.random.default_rng(0).normal(size=(2, 1, 3, 4)), "past": [0, 2**31 - 1]}
    assert region.tensors["next"].dtype is DType.INT64
    np.testing.assert_allclose(on_machine(region, inputs, pools)["y"], reference.evaluate(region, inputs)["y"], 1e-5)


@pytest.mark.parametrize(
    ("beside", "value", "expected"),
    [
        ("DOUBLE", 0.1, "DOUBLE"),
        ("DOUBLE", 1e-300, "DOUBLE"),
        ("INT8", 300, "INT32"),
        ("INT32", 2**40, "INT64"),
        ("INT32", 2.0, "FLOAT"),
        ("HALF", 2, "FLOAT"),
    ],
)
def test_a_constant_takes_its_type_from_its_neighbours(beside, value, expected):
    tensors = graph({"x": {"dim": [2], "data_type": beside}, "c": {"value": value}}, pointwise("MUL", "xc")).tensors
    assert (tensors["c"].dtype.name, tensors["c"].value) == (expected, value)


def test_a_constant_has_a_type_at_each_of_its_readers():
    tensors = {"i": {"dim": [1], "data_type": "INT32"}, "one": {"value": 1}, "two": {"value": 2}}
    nodes = pointwise("DIV", ["i", "two"], "whole"), pointwise("DIV", ["one", "two"], "half")
    region = graph(tensors, *nodes, outputs=["whole", "half"])
    results = reference.evaluate(region, {"i": [7]})
    assert (results["whole"].item(), results["half"].item()) == (3, 0.5)
    assert spec.load(spec.to_document(region)) == region


def test_a_host_scalar_of_double_arithmetic_is_double():
    region = graph({"x": [2], "s": {"is_pass_by_value": True}}, pointwise("SUB", "xs"), io="DOUBLE")
    assert reference.evaluate(region, {"x": [0.1, 0.1], "s": 0.1})["y"].tolist() == [0, 0]
