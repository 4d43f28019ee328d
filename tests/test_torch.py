"""The PyTorch ops on the CPU, around a stand-in plan that checks its tensors as a real one does."""

import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from hypothesis import given, settings  # noqa: E402
from hypothesis import strategies as st  # noqa: E402
from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402

from cudnn_compile import UsageError, reference, spec  # noqa: E402
from cudnn_compile.runtime import arrays, checks  # noqa: E402
from cudnn_compile.torch import custom_op, differentiable  # noqa: E402
from tests import torch_graphs as graphs  # noqa: E402
from tests.torch_graphs import NORM, NORM_BACKWARD, ROWS, SGD, WIDTH, graph, pointwise  # noqa: E402
from tests.torch_tensors import with_storage_of  # noqa: E402


class StandIn:
    workspace_bytes = 64

    def __init__(self, document, **tensors):
        self.graph = spec.load({**document, "tensors": {**document["tensors"], **tensors}})
        self.name, self.ranges = self.graph.name, {}
        self.tensors = {tensor.name: tensor for tensor in self.graph.having("input", "scalar", "output")}

    def execute(self, given, workspace):
        assert workspace.nbytes == self.workspace_bytes
        self.given = given
        for tensor in self.graph.having("input", "output"):
            checks.check_array(tensor, arrays.view_of(tensor.name, given[tensor.name])._replace(ordinal=0))
        inputs = {t.name: given[t.name].detach().numpy() for t in self.graph.having("input")}
        inputs |= {t.name: np.array([checks.scalar_value(t, given[t.name])]) for t in self.graph.having("scalar")}
        for name, values in reference.evaluate(self.graph, inputs).items():
            given[name].copy_(torch.from_numpy(values))


@pytest.fixture(scope="module")
def pair():
    return StandIn(NORM), StandIn(NORM_BACKWARD)


def traced(function, backend="aot_eager", **options):
    torch._dynamo.reset()
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def test_a_model_trains_with_the_plain_models_gradients(pair):
    graphs.assert_trains_as_the_plain_model(*pair, "cpu")
    graphs.assert_trains_as_the_plain_model(*pair, "cpu", traced)


def test_gradients_may_arrive_in_any_layout(pair):
    graphs.assert_takes_awkward_gradients(*pair, "cpu")


def test_the_plans_may_differ_in_axes_of_size_one(pair):
    taller = {name: {"dim": [*entry["dim"], 1, 1]} for name, entry in NORM_BACKWARD["tensors"].items()}
    graphs.assert_takes_awkward_gradients(pair[0], StandIn(NORM_BACKWARD, **taller), "cpu")


def test_pytorchs_own_checks_of_an_op_pass(pair):
    x, scale = torch.randn(ROWS, WIDTH, requires_grad=True), torch.randn(1, WIDTH, requires_grad=True)
    update = custom_op(StandIn(SGD), in_place=True)
    for op, arguments in (
        (differentiable(*pair), (x, scale)),
        (update, (torch.randn(WIDTH), torch.randn(WIDTH), torch.tensor(0.5))),
    ):
        assert set(torch.library.opcheck(op.overload, arguments).values()) == {"SUCCESS"}


@settings(max_examples=25)
@given(st.permutations([0, 1, 2]), st.integers(0, 4), st.integers(1, 2), st.sampled_from(["row_major", "NHWC"]))
def test_an_input_is_copied_only_if_its_layout_is_not_the_plans(order, offset, step, layout):
    plan = StandIn(graph("negate", {"x": {"dim": [2, 3, 4], "layout": layout}}, [pointwise("NEG", "y", "x")], ["y"]))
    memory = torch.randn(offset + 24 * step)[offset::step]
    x = memory.view([(2, 3, 4)[axis] for axis in order]).permute(*np.argsort(order))
    y = custom_op(plan)(x=x)["y"]
    assert torch.equal(y, -x) and y.stride() == plan.tensors["y"].stride
    fits = x.stride() == plan.tensors["x"].stride and offset % 4 == 0
    assert (plan.given["x"].data_ptr() == x.data_ptr()) == fits


def test_an_input_that_the_plan_broadcasts_must_be_broadcast():
    op = custom_op(StandIn(graph("n", {"x": {"dim": [2, 4], "stride": [0, 1]}}, [pointwise("NEG", "y", "x")], ["y"])))
    assert op(x=torch.ones(4).expand(2, 4))["y"].sum() == -8
    with pytest.raises(UsageError, match="`x` has strides"):
        op(x=torch.randn(2, 4))


@pytest.mark.parametrize("wrap", [lambda function: function, traced], ids=["eager", "compiled"])
@pytest.mark.parametrize("step", [1, 2])
def test_only_an_in_place_op_changes_its_input(wrap, step):
    plan, w = StandIn(SGD), torch.ones(WIDTH * step)[::step]
    given = {"w.old": w, "g": torch.ones(WIDTH)}
    fresh, in_place = custom_op(plan), custom_op(plan, in_place=True)
    assert (wrap(lambda: fresh(given, lr=0.25))()["w:new"] == 0.75).all() and (w == 1).all()
    assert wrap(lambda: in_place(given, lr=0.25))()["w:new"] is w and (w == 0.75).all()


@pytest.mark.parametrize("wrap", [lambda function: function, traced], ids=["eager", "compiled"])
def test_autograd_notices_an_in_place_op(wrap):
    op, w, x = custom_op(StandIn(SGD), in_place=True), torch.ones(WIDTH), torch.ones(WIDTH, requires_grad=True)
    loss = (w * x).sum()
    wrap(lambda: op({"w.old": w, "g": torch.ones(WIDTH)}, lr=0.25))()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_op_keeps_the_sign_of_a_negated_view():
    w = torch.ones(WIDTH)
    given = {"w.old": torch._neg_view(w), "g": torch._neg_view(torch.ones(2 * WIDTH)[::2]), "lr": 0.25}
    assert (custom_op(StandIn(SGD))(given)["w:new"] == -0.75).all()
    custom_op(StandIn(SGD), in_place=True)(given)
    assert (w == 0.75).all()


@pytest.mark.parametrize("step", [1, 2], ids=["as it lies", "to be copied"])
def test_an_op_refuses_a_tensor_without_memory(step):
    op, g = custom_op(StandIn(SGD)), torch.ones(WIDTH * step)[::step]
    for unreadable in (g.to_sparse(), with_storage_of(g, 0)):
        with pytest.raises(UsageError, match="`g` has no memory of its own"):
            op({"w.old": torch.ones(WIDTH), "g": unreadable, "lr": 0.25})


def test_a_changing_host_scalar_is_not_compiled_for_each_value():
    op, counter = custom_op(StandIn(SGD)), CompileCounterWithBackend("aot_eager")
    step = traced(lambda w, lr: op({"w.old": w, "g": w, "lr": lr})["w:new"], counter)
    for lr in (0.5, 0.25, 0.125, 0.75, 1.5):
        assert (step(torch.ones(WIDTH), lr) == 1 - lr).all()
    assert counter.frame_count <= 2
    assert torch.Tag.cudagraph_unsafe in op.overload.tags


def test_an_integer_host_scalar_keeps_all_its_bits():
    plan = StandIn(SGD, lr={"is_pass_by_value": True, "data_type": "INT64"})
    for value in (-(2**63), 2**53 + 1, 2**63 - 1):
        custom_op(plan)({"w.old": torch.ones(WIDTH), "g": torch.ones(WIDTH)}, lr=value)
        assert plan.given["lr"] == value


def test_a_host_scalar_reaches_the_backward_plan():
    tensors = {"k": {"is_pass_by_value": True}, "x": {"dim": [4]}}
    scaling = graph("scaling", tensors, [pointwise("MUL", "y", "x", "k")], ["y"])
    backward = graph("back", {"k": tensors["k"], "g": {"dim": [4]}}, [pointwise("MUL", "h", "g", "k")], ["h"])
    op = differentiable(StandIn(scaling), StandIn(backward), {"y": "g", "x": "h"})
    x = torch.ones(4, requires_grad=True)
    traced(lambda x: op(x=x, k=3.0)["y"])(x).sum().backward()
    assert x.grad.tolist() == [3.0] * 4


def test_dynamic_shapes_and_meta_tensors_give_the_plans_dims(pair):
    op, x, scale = custom_op(pair[0]), torch.randn(ROWS, WIDTH), torch.ones(1, WIDTH)
    y = traced(lambda x: op(x=x, scale=scale)["y"], dynamic=True)(x)
    torch.testing.assert_close(y, graphs.plain_norm(x, scale)["y"])
    assert op(x=x.to("meta"), scale=scale.to("meta"))["inv"].shape == (ROWS, 1)


def test_an_ops_name_stands_for_its_tensors(pair):
    def name(plan):
        return str(custom_op(plan).overload).rsplit("_", 1)

    assert custom_op(pair[0]) is custom_op(pair[0])
    first, twin, other = name(pair[0]), name(StandIn(NORM)), name(StandIn(NORM, y={"layout": "column_major"}))
    assert first[0] == twin[0] != other[0] and first != twin


def test_a_model_can_be_copied(pair):
    model, x = graphs.Model(differentiable(*pair)), torch.randn(ROWS, 8)
    assert torch.equal(copy.deepcopy(model)(x), model(x))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.ones(1, WIDTH)}, "`x` has shape"),
        ({"x": torch.ones(WIDTH, ROWS).double().t()}, "`x` has dtype float64"),
        ({"x": [1.0]}, "`x` is a list"),
        ({"z": 1}, "takes x, scale, but was given x, scale, z"),
    ],
)
def test_a_wrong_input_is_named(pair, changes, message):
    with pytest.raises(UsageError, match=message):
        custom_op(pair[0])({"x": torch.ones(ROWS, WIDTH), "scale": torch.ones(1, WIDTH)} | changes)


@pytest.mark.parametrize(
    ("gradients", "changes", "message"),
    [
        ({"q": "dy"}, {}, "names `q`"),
        ({"y": "dx"}, {}, "must be an input"),
        ({"y": "dy"}, {}, "return an input's"),
        ({"y": "x", "x": "dx"}, {}, "reads `dy`"),
        ({"y": "dy", "x": "dscale"}, {}, r"`dscale` is \[1, 64\]"),
        (None, {"x": {"dim": [ROWS, WIDTH], "data_type": "HALF"}}, "but a HALF input"),
    ],
)
def test_plans_that_do_not_pair_are_refused(pair, gradients, changes, message):
    with pytest.raises(UsageError, match=message):
        differentiable(pair[0], StandIn(NORM_BACKWARD, **changes), gradients)


def test_no_gradient_is_dropped_in_silence(pair):
    op = differentiable(*pair, {"y": "dy", "x": "dx"})
    x, scale = torch.ones(ROWS, WIDTH, requires_grad=True), torch.ones(1, WIDTH, requires_grad=True)
    with pytest.raises(UsageError, match="`scale` requires a gradient"):
        op(x=x, scale=scale)
    results = op(x=x, scale=scale.detach())
    assert results["y"].requires_grad and not results["inv"].requires_grad


def test_in_place_needs_an_alias_of_the_same_form(pair):
    with pytest.raises(UsageError, match="none of its outputs"):
        custom_op(pair[0], in_place=True)
    with pytest.raises(UsageError, match="needs the type"):
        custom_op(StandIn(SGD, **{"w:new": {"alias": "w.old", "data_type": "HALF"}}), in_place=True)


def test_the_package_does_not_import_pytorch():
    script = "import sys, cudnn_compile.api, cudnn_compile.cli; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[1]) == b"False\n"
