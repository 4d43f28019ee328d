"""A graph's `requires`."""

import pytest

from cudnn_compile import spec


def faults(requires, **params):
    node = {"tag": "POINTWISE", "mode": "NEG", "inputs": {"IN_0": "x"}, "outputs": {"OUT_0": "y"}}
    graph = {"params": {"B": 2, "T": 8}, "requires": requires, "io_data_type": "FLOAT", "outputs": ["y"]}
    found = spec.GraphFile(graph | {"tensors": {"x": {"dim": ["B", "T"]}}, "nodes": [node]}).check(params)
    return [f"{each.code}: {each.message}" for each in found]


def test_a_setting_must_meet_each_requirement():
    requires = ["T <= 512", "T == 2 * (T // 2)", "B * T != 1", "B < T", "T > 0", "B >= 1"]
    assert faults(requires) == faults(requires, T=512) == []
    assert faults(requires, T=514) == ["unmet-requirement: the graph requires `T <= 512`, but T is 514"]
    assert faults(requires, B=8) == ["unmet-requirement: the graph requires `B < T`, but B is 8 and T is 8"]


@pytest.mark.parametrize(
    ("requires", "code"),
    [
        ("T <= 4", "invalid-value"),
        (["T"], "invalid-expression"),
        ([True], "invalid-expression"),
        (["1 <= T <= 9"], "invalid-expression"),
        (["T / 2 == 4"], "invalid-expression"),
        (["T // (B - 2) > 0"], "invalid-expression"),
        (["S <= 9"], "unknown-parameter"),
    ],
)
def test_a_faulty_requirement_is_reported_once(requires, code):
    assert [fault.partition(":")[0] for fault in faults(requires)] == [code]
