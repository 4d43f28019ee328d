"""Which PyTorch tensors a plan can read, and how it tells autograd of a write. The CPU's show both."""

import pytest

torch = pytest.importorskip("torch")

from cudnn_compile import UsageError  # noqa: E402
from cudnn_compile.runtime import arrays, torch_arrays  # noqa: E402
from tests.torch_tensors import UNREADABLE  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # of PyTorch's prototypes


@pytest.mark.parametrize("kind", UNREADABLE)
def test_a_tensor_whose_values_are_not_at_its_address_is_refused(kind):
    make, message = UNREADABLE[kind]
    with pytest.raises(UsageError, match=f"`x` {message}"):
        arrays.view_of("x", make(torch.ones(8, 8)))


def test_a_tensor_inside_vmap_is_refused():
    with pytest.raises(UsageError, match=r"`x` has no memory of its own.*torch\.func"):
        torch.vmap(lambda row: arrays.view_of("x", row))(torch.ones(2, 4))


def test_views_and_subclasses_with_memory_are_taken():
    class Tagged(torch.Tensor):
        pass

    x = torch.ones(8, 8)
    for tensor in (x.t(), x[7:], x[:, 7], x[7, 7], x[7].expand(9, 8), torch.nn.Parameter(x), x.as_subclass(Tagged)):
        view = arrays.view_of("x", tensor)
        assert (view.address, view.stride) == (tensor.data_ptr(), tensor.stride())


def test_a_write_counts_once_for_each_tensor_at_its_address():
    weight, other = torch.ones(4), torch.ones(4)
    with torch.inference_mode():
        uncounted = torch.ones(4)
    detached = weight.data  # it has a counter of its own
    views = [arrays.view_of("", tensor) for tensor in (weight, weight, detached, other, uncounted)]
    torch_arrays.version_bumper(views, [weight.data_ptr(), uncounted.data_ptr()])()
    assert (weight._version, detached._version, other._version) == (1, 1, 0)


def test_a_stream_of_the_cpu_is_refused():
    with pytest.raises(UsageError, match="not a CUDA stream"):
        arrays.stream_handle(torch.Stream(device="cpu"))
