"""The ATen translator against PyTorch's own CUDA kernels, and the nodes that it added."""

import pytest

pytest.importorskip("torch")

from tests import test_bits, test_scan
from tests.dynamo.checking import compiled
from tests.importing import test_aten_gradients as gradients
from tests.importing import test_aten_products as products
from tests.importing.tracing import assert_near, assert_same_gradients


@pytest.fixture
def on_hopper(torch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("PyTorch has some of these kernels only for Hopper")


@pytest.mark.parametrize("name", gradients.CASES)
def test_the_graphs_traced_for_cuda_match_through_the_reference(name, torch):
    gradients.check_case(name, torch.bfloat16, "cuda")


@pytest.mark.parametrize("name", products.CASES)
def test_pytorchs_kernels_match_the_formulas(name, torch, on_hopper):
    torch.manual_seed(0)
    function, inputs, expected = products.CASES[name]()
    assert_near(function(*(x.cuda() for x in inputs)), expected, 0.02)


def test_a_mixture_of_experts_matches_through_the_reference(torch, on_hopper):
    assert_same_gradients(products.mixture, *products.mixture_inputs("cuda"))


def test_int4_weights_are_repacked_by_a_plan(torch):
    function, inputs, expected = products.int4_case(8, 128)
    assert_near(compiled(function)(*(x.cuda() for x in inputs)), expected, 0.02)


def test_a_convolution_takes_tf32_beside_a_product_that_does_not(torch):
    def function(x, w):
        return torch.conv2d(x, w, padding=1), w.flatten(1) @ w.flatten(1).T

    x, w = (torch.randn(dim, device="cuda") for dim in ((4, 64, 28, 28), (64, 64, 3, 3)))
    (image, product), exact = compiled(function)(x, w), function(x.double(), w.double())
    assert_near(image, exact[0], 2e-3)
    assert_near(product, exact[1], 1e-5)


@pytest.mark.parametrize("case", test_scan.SCANS[1:3])
def test_scans(case, gpu, pools):
    test_scan.check_every_kernel(*case, pools)


def test_modes_on_bits(gpu, pools):
    test_bits.check_every_mode(pools)
