"""Small products and convolutions, whose K is split within a cluster."""

from dataclasses import replace

import pytest

from cudnn_compile import devices
from cudnn_compile.backends.generated.conv.patches import Patches
from cudnn_compile.backends.generated.gemm import gathered
from cudnn_compile.cuda import nvrtc
from tests.candidates import assert_family_right, candidates
from tests.lowering.graphs import filtering
from tests.tensor_core_graphs import biased, siblings

H100 = devices.load_target("h100")
CASES = {
    "deep": lambda: biased(70, 24, 2100),
    "more steps than stages": lambda: biased(20, 16, 9000, io="HALF"),
    "odd, with a FLOAT result": lambda: biased(33, 13, 1500, result="FLOAT"),
    "row-major, in batches": lambda: biased(40, 72, 700, ("column", "row"), batch=(2,)),
    "siblings": lambda: siblings(24, 1024, (16, 2), (24, 2)),
    "overhanging patches": lambda: filtering("FPROP", [1, 128, 7, 7], [16, 128, 3, 3], padding=(1, 1), then="bzr"),
    "strided": lambda: filtering("FPROP", [1, 72, 27, 28], [24, 72, 1, 1], stride=2, then="b"),
    "data gradient": lambda: filtering("DGRAD", [1, 64, 5, 11], [64, 64, 3, 3], padding=(1, 1)),
}


@pytest.mark.parametrize("name", CASES)
def test_candidates_are_right(name, pools):
    assert_family_right(CASES[name](), pools, "cluster", chosen=slice(2))


def test_a_deep_product_of_few_tiles_fills_the_gpu_in_one_launch(libraries):
    best, *_ = candidates(biased(128, 768, 3072), H100, "cluster")[1]
    (launch,) = best.launches
    assert "slices" in best.engine and not best.buffers
    assert H100.multiprocessors // 2 < launch.grid <= H100.multiprocessors
    assert 2 * (launch.shared_bytes + 1024) <= H100.shared_memory + 1024
    assert nvrtc.compile_kernel(launch.source, "sm_90a").startswith(b"\x7fELF")


def test_a_large_product_is_left_to_the_persistent_kernel():
    assert not candidates(biased(4096, 4096, 512), H100, "cluster")[1]


def test_patches_overhang_only_to_save_some():
    exact, single = Patches(64, 14, 14), Patches(1, 14, 14, may_overhang=True)
    assert replace(exact, may_overhang=True).shape == exact.shape
    assert single.count == 4


def test_the_persistent_kernel_takes_patches_that_overhang(pools):
    graph = filtering("FPROP", [1, 64, 7, 7], [32, 64, 3, 3], padding=(1, 1), then="bzr")
    assert_family_right(graph, pools, "hopper", chosen=slice(2))


@pytest.mark.parametrize("layout", ["row_major", "channels_last"])
def test_a_filter_as_large_as_its_images_is_a_matrix(layout, pools):
    graph = filtering("FPROP", [70, 3, 2, 4, 5], [24, 3, 2, 4, 5], stride=2, layout=layout, then="b")
    assert_family_right(graph, pools, "cluster", chosen=slice(1))


@pytest.mark.parametrize("way", ["FPROP", "DGRAD"])
def test_a_tap_may_end_within_a_step(way, pools):
    assert_family_right(
        filtering(way, [1, 56, 8, 8], [104, 56, 2, 3], padding=(1, 1)), pools, "cluster", chosen=slice(1)
    )


def test_a_shallow_product_of_many_tiles(pools):
    rows = 175 * pools.device.multiprocessors
    assert len(assert_family_right(biased(rows, 72, 96), pools, "cluster")) >= 2


def test_a_data_gradient_on_turned_filters(pools, monkeypatch):
    monkeypatch.setattr(gathered, "_LEAST_TURNED_ROWS", 64)
    graph = filtering("DGRAD", [1, 264, 8, 8], [64, 264, 1, 2], padding=(0, 0))
    assert_family_right(graph, pools, "gathered", chosen=slice(1))
