"""PyTorch tensors that a plan must refuse, and the version counters of those that it writes."""

import pytest

pytest.importorskip("torch")

from cudnn_compile import Plan, UsageError
from cudnn_compile.torch import custom_op
from tests.gpu.small_plans import addition, filled, values
from tests.torch_tensors import UNREADABLE, with_storage_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # of PyTorch's prototypes


@pytest.fixture
def plan(torch, pools):
    with Plan(addition(pools)) as opened:
        yield opened


@pytest.mark.parametrize("kind", UNREADABLE)
def test_a_tensor_whose_values_are_not_at_its_address_is_refused(kind, plan, torch):
    make, message = UNREADABLE[kind]
    good = {name: filled(torch, 1) for name in "aby"}
    for name in "ay":
        with pytest.raises(UsageError, match=f"`{name}` {message}"):
            plan.bind({**good, name: make(torch.ones(8, 8, device="cuda"))})


def test_a_dtensor_is_refused(plan, torch):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Replicate
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        local = filled(torch, 1)
        a = DTensor.from_local(local, DeviceMesh(local.device.type, [0]), [Replicate()])
        with pytest.raises(UsageError, match=r"`a` has no memory of its own: it is a DTensor.*to_local"):
            plan.bind({"a": a, "b": local, "y": filled(torch, 0)})
        assert values(plan(a=a.to_local(), b=local)["y"]) == {2}
    finally:
        torch.distributed.destroy_process_group()


def test_a_binding_refuses_a_storage_that_was_freed_since(plan, torch):
    tensors = {name: filled(torch, 1) for name in "aby"}
    launch = plan.bind(tensors)
    with_storage_of(tensors["b"], 0)
    with pytest.raises(UsageError, match="`b` had its storage freed or moved after `bind`"):
        launch()


WRITES = {
    "call": lambda plan, tensors: lambda: plan(tensors),
    "execute": lambda plan, tensors: lambda: plan.execute(tensors),
    "binding": lambda plan, tensors: plan.bind(tensors),
}


@pytest.mark.parametrize("way", WRITES)
def test_each_write_bumps_the_version_counter(way, plan, torch):
    a, b, y = (filled(torch, 1) for _ in range(3))
    for output, written in ((y, y), (a, a), (a.data, a)):
        write = WRITES[way](plan, {"a": a, "b": b, "y": output})
        for _ in range(3):
            before = [tensor._version for tensor in (a, b, y)]
            write()
            bumped = [tensor._version > version for tensor, version in zip((a, b, y), before, strict=True)]
            assert bumped == [tensor is written for tensor in (a, b, y)]
    with torch.inference_mode():
        uncounted = filled(torch, 0)
    WRITES[way](plan, {"a": b, "b": b, "y": uncounted})()
    assert values(uncounted) == {2}


@pytest.mark.parametrize("way", ["execute", "op"])
def test_autograd_notices_that_a_saved_tensor_was_overwritten(way, plan, torch):
    a, b, x = filled(torch, 1), filled(torch, 1), filled(torch, 1).requires_grad_()
    loss = (a * x).sum()
    if way == "op":
        custom_op(plan, in_place=True)(a=a, b=b)
    else:
        plan.execute({"a": a, "b": b, "y": a})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
