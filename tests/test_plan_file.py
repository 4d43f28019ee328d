"""Plans on disk. These are built for an H100 with the real cuDNN and NVRTC."""

import hashlib
import json
import struct
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cudnn_compile import PlanError, UsageError
from cudnn_compile.plan import plan_file
from cudnn_compile.plan.steps import CudnnLaunch, KernelLaunch
from tests.lowering.graphs import graph, matmul, wgrad
from tests.plans import build

REBUILD = "cudnn-compile compile GRAPH -o DIR"


@pytest.fixture(scope="module")
def content(for_h100):
    """A cuDNN step and a generated one with tensor maps, under names that are not ASCII."""
    tensors = {name: {"dim": [2, 16, 8, 8], "layout": "channels_last"} for name in ("x", "dy")}
    tensors |= {"y": [16, 16, 1, 1], "größe": [128, 64], "b": [64, 64]}
    return build(
        graph(tensors, wgrad(2), matmul("größe", result="積"), outputs=["y", "積"], io="HALF"),
        for_h100,
        engines=["cudnn"],
    )


@pytest.fixture(scope="module")
def data(content):
    return plan_file.encode(content)


def test_a_round_trip_keeps_everything(content, data, tmp_path):
    assert set(map(type, content.executable.launches)) == {CudnnLaunch, KernelLaunch}
    plan_file.write(content, tmp_path / "new" / "p.plan")
    assert plan_file.read(tmp_path / "new" / "p.plan") == content
    assert [path.read_bytes() for path in (tmp_path / "new").iterdir()] == [data]


def test_equal_kernels_are_stored_once(content, data):
    blobs = plan_file.unpack(plan_file.encode(replace(content, steps=content.steps * 3)), "p")[1]
    assert blobs == plan_file.unpack(data, "p")[1]


def positions(data):
    return st.integers(0, 100) | st.integers(0, len(data) - 1)


@given(draw=st.data())
def test_a_truncated_plan_is_refused(draw, data):
    with pytest.raises(PlanError, match=f"^p.plan is (truncated|empty).*{REBUILD}"):
        plan_file.decode(data[: draw.draw(positions(data))], "p.plan")


@given(draw=st.data(), bit=st.integers(0, 7))
def test_a_plan_with_any_bit_changed_is_refused(draw, bit, data):
    altered = bytearray(data)
    altered[draw.draw(positions(data))] ^= 1 << bit
    with pytest.raises(PlanError, match=REBUILD):
        plan_file.decode(bytes(altered), "p.plan")


def with_header(header, version=1, blobs=b""):
    sizes = struct.pack("<IQQ", version, len(header), len(blobs))
    return plan_file.MAGIC + sizes + hashlib.sha256(header + blobs).digest() + header + blobs


def with_launches_edited(data, version, edit):
    header, blobs = plan_file.unpack(data, "p")
    del header["format_version"]
    for step in header["steps"]:
        for launch in step["launches"]:
            edit(launch)
    return with_header(json.dumps({**header, "blobs": list(map(len, blobs))}).encode(), version, b"".join(blobs))


def test_format_2_gains_launch_kinds_and_16_bit_tensor_maps(content, data):
    def to_format_2(launch):
        del launch["kind"]
        for _, tensor_map in launch.get("maps", ()):
            assert tensor_map.pop("element_bytes") == 2

    old = plan_file.decode(with_launches_edited(data, 2, to_format_2), "p")
    assert old == content and old.format_version == 2
    assert any(launch.maps for launch in old.executable.launches if launch.kind == "kernel")


def test_a_tensor_map_keeps_its_element_size(data):
    def to_bytes(launch):
        for _, tensor_map in launch.get("maps", ()):
            tensor_map["element_bytes"] = 1

    plan = plan_file.decode(with_launches_edited(data, 3, to_bytes), "p")
    launches = plan_file.decode(plan_file.encode(plan), "p").executable.launches
    assert {tiling.element_bytes for each in launches if each.kind == "kernel" for _, tiling in each.maps} == {1}


def test_an_unknown_kind_of_launch_is_refused(data):
    with pytest.raises(PlanError, match=f"malformed.*cublas.*{REBUILD}"):
        plan_file.decode(with_launches_edited(data, 3, lambda launch: launch.update(kind="cublas")), "p")


DAMAGE = {
    "was altered": lambda data: data + b"\0",
    "format version 4, newer than this release's 3; upgrade": lambda data: plan_file.MAGIC + b"\4" + data[13:],
    "not a plan file": lambda data: b"nodes: []\n" * 100,
    "header is malformed": lambda data: with_header(b'"text"'),
    "malformed.*tensors": lambda data: with_header(b'{"blobs": [], "steps": []}'),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_refusal_gives_the_cause_and_the_command(cause, data, tmp_path):
    (tmp_path / "p.plan").write_bytes(DAMAGE[cause](data))
    with pytest.raises(PlanError, match=f"p.plan .*{cause}.*{REBUILD}"):
        plan_file.read(tmp_path / "p.plan")


def test_a_missing_file_is_the_callers_fault(tmp_path):
    with pytest.raises(UsageError, match=r"cannot read .*absent\.plan"):
        plan_file.read(tmp_path / "absent.plan")


def test_an_interrupted_write_leaves_the_earlier_plan(content, tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    (tmp_path / "p.plan").write_bytes(plan_file.MAGIC + b"earlier")
    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        plan_file.write(content, tmp_path / "p.plan")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [plan_file.MAGIC + b"earlier"]
