"""The sums along a product's rows that its epilogue takes. Without a GPU, Hopper's kernels are emulated."""

import pytest

from cudnn_compile.backends.generated.gemm import row_sums
from cudnn_compile.backends.generated.gemm.hopper_tiling import Tiling
from cudnn_compile.passes.partition import partition
from cudnn_compile.passes.row_sums import ends_in_row_sums
from cudnn_compile.passes.simplify import simplify
from tests.candidates import assert_family_right, candidates, device_for
from tests.lowering.graphs import graph, matmul, pointwise, reduction, softmax, varying
from tests.plans import build
from tests.ranges.checking import faults_of_family, regions_in
from tests.row_sum_graphs import head, loss


@pytest.mark.parametrize(
    "whole",
    [
        loss(columns=1027),
        loss(columns=1056, batch=(2,), rows=40),
        loss(layout="row_major"),
        head(reduction("MIN", [-1], "logits"), outputs=("y", "logits")),
    ],
    ids=["odd rows", "batches", "row-major", "least"],
)
def test_the_sums_are_right(whole, pools):
    (engine,) = assert_family_right(whole, pools, "hopper", chosen=slice(1))
    assert engine.endswith("with sums")


@pytest.mark.parametrize(
    "tiling", [Tiling(256), Tiling(96, consumers=1), Tiling(64, slabs=2), Tiling(128, slabs=2, ping_pong=True)], ids=str
)
def test_an_argmax_is_right_without_a_stored_product(tiling, pools, monkeypatch):
    monkeypatch.setattr(row_sums, "tilings", lambda *_: [tiling])
    operands = {"a": [300, 16], "b": {"dim": [16, 1031], "layout": "column_major"}}
    whole = graph(operands, matmul(result="logits"), reduction("ARGMAX", [-1], "logits"), io="BFLOAT16")
    assert assert_family_right(whole, pools, "hopper") == [f"hopper {tiling}, with sums"]


def test_rows_may_vary(pools, monkeypatch):
    monkeypatch.setattr(row_sums, "tilings", lambda *_: [Tiling(128)])
    whole = loss(rows=varying(T=(65, 200, 130))[0], columns=1027)
    (region,) = regions_in(whole.band, whole)
    engines, faults = faults_of_family(region, pools, "hopper", [{"T": 65}, {"T": 131}, {"T": 200}])
    assert (engines, faults) == (["hopper 128x128, with sums"], {})


@pytest.mark.parametrize(
    "whole",
    [head(*softmax(-1, "logits")), loss(columns=1000), head(reduction("ADD", [0], "logits"), columns=1024)],
    ids=["a large result needs them", "short rows", "down the columns"],
)
def test_other_sums_are_left_to_other_kernels(whole):
    assert not any(map(ends_in_row_sums, partition(simplify(whole))))


def test_a_column_major_result_has_no_such_kernel(pools):
    """Its operands swap, so that the stores run along memory."""
    whole = head(reduction("MAX", [-1], "logits"), outputs=("y", "logits"), logits={"layout": "column_major"})
    assert candidates(whole, device_for("hopper", pools), "hopper")[1] == []


def test_sums_that_need_two_passes_have_no_such_kernel(pools):
    below = reduction("AVG", [-1], "logits", "mean"), pointwise("SUB", ["logits", "mean"], "below")
    assert candidates(head(*below, reduction("NORM1", [-1], "below")), device_for("hopper", pools), "hopper")[1] == []


@pytest.mark.parametrize("rows", [4096, *varying(T=(1024, 4096, 4096))], ids=["fixed", "varying"])
def test_an_untuned_loss_takes_its_sums_in_the_epilogue(rows, for_h100):
    engines = [step.engine for step in build(loss(rows=rows, columns=32000), for_h100).steps]
    assert engines and all(engine.endswith("with sums") for engine in engines)
