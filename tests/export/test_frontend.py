"""`compile --whole-graph` and `export`, against the real cuDNN and cudnn-frontend, with no GPU."""

import json
import struct
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import cudnn_compile
from cudnn_compile import UnsupportedError, devices, spec
from cudnn_compile.cli import main
from cudnn_compile.export import frontend as export
from cudnn_compile.plan import plan_file

GRAPHS = Path(__file__).parents[2] / "graphs"


@pytest.fixture(scope="module")
def wgrad(libraries):
    """The graph that cuDNN builds with no driver."""
    document = spec.to_document(spec.load(GRAPHS / "wgrad_stem.yaml"))
    document["tensors"]["dy"]["uid"] = 1
    document["tensors"]["dw"]["uid"] = 2**40
    return cudnn_compile.compile(document, target="h100", whole_graph=True).content


@pytest.fixture(scope="module")
def load(wgrad):
    """Loads a blob in the frontend."""
    frontend = pytest.importorskip("cudnn", minversion="1.35")
    device = frontend.create_device_properties(json.dumps(devices.load_target("h100").properties))

    def load(blob):
        graph = frontend.pygraph(device_property=device)
        graph.deserialize(blob)
        return graph

    return load


@pytest.fixture
def run(tmp_path):
    def run(plan, output="a.bin"):
        plan_file.write(plan, tmp_path / "a.plan")
        arguments = ["export", str(tmp_path / "a.plan"), "--format", "frontend", "-o", str(tmp_path / output)]
        return CliRunner().invoke(main, arguments)

    return run


def with_step(plan, **changes):
    return replace(plan, steps=(replace(plan.steps[0], **changes),))


def test_whole_graph_passes_over_a_generated_kernel_and_is_recorded(wgrad):
    assert [step.kind for step in wgrad.steps] == ["cudnn"] and wgrad.settings["whole_graph"] is True
    assert export.obstacle(cudnn_compile.compile(wgrad.graph, target="h100").content)


@pytest.mark.parametrize(
    ("name", "reason"),
    [("llama_mlp_decode", "falls into"), ("examples/sgd_step", "alias"), ("rng_mask", "no engine for RNG")],
)
def test_whole_graph_says_why_it_finds_no_engine(wgrad, name, reason):
    with pytest.raises(UnsupportedError, match=reason):
        cudnn_compile.compile(GRAPHS / f"{name}.yaml", target="h100", whole_graph=True)


def test_export_prints_the_declared_uids_and_numbers_the_rest(wgrad, run, tmp_path):
    result = run(wgrad)
    assert result.exit_code == 0 and (tmp_path / "a.bin").read_bytes() == export.to_frontend(wgrad).blob
    assert all(line in result.stdout for line in ("uid 1: input dy", "uid 2: input x", f"uid {2**40}: output dw"))
    assert "warning" in result.stderr and not run(replace(wgrad, verified=True)).stderr


@settings(max_examples=15)
@given(st.lists(st.integers(0, 4) | st.integers(2**31, 2**63 - 1), min_size=3, max_size=3, unique=True), st.data())
def test_the_frontend_loads_a_blob_and_asks_for_the_printed_uids(wgrad, load, uids, data):
    uids = [data.draw(st.sampled_from([uid, None])) for uid in uids]
    plan = replace(wgrad, tensors=tuple(replace(t, uid=uid) for t, uid in zip(wgrad.tensors, uids, strict=True)))
    blob, tensors = export.to_frontend(plan)
    assert len(tensors) == 3 and all(tensor.uid in (None, uid) for uid, tensor in tensors.items())
    loaded = load(blob)
    assert loaded._variant_pack_uids() == sorted(tensors) and loaded.get_workspace_size() == plan.workspace.size


def test_a_constant_and_a_second_reading_of_an_input_need_no_binding(wgrad, load):
    (launch,) = wgrad.steps[0].launches
    bits = struct.pack("<f", -1e-5)
    launch = replace(launch, uids=(*launch.uids, 77), operands=(*launch.operands, "x"), constants=((78, bits),))
    loaded = load(export.to_frontend(with_step(wgrad, launches=(launch,))).blob)
    assert loaded._variant_pack_uids() == [1, 2, 2**40]
    assert b"valuel" + bits[::-1] in loaded.serialize(as_bytes=True)  # UBJSON is big-endian


def test_any_other_plan_gets_a_reason_and_a_remedy(wgrad, run, tmp_path):
    for reason, plan in {
        "2 steps": replace(wgrad, steps=wgrad.steps * 2),
        "without a GPU": with_step(wgrad, finished=False),
        "generated kernel": cudnn_compile.compile(wgrad.graph, target="h100", exclude_engines="cudnn").content,
    }.items():
        result = run(plan)
        assert result.exit_code == 1 and reason in result.stderr and "--whole-graph" in result.stderr
    assert not (tmp_path / "a.bin").exists()


def test_a_uid_that_the_plan_uses_inside_is_refused(wgrad):
    taken = wgrad.steps[0].launches[0].uids[-1]
    with pytest.raises(UnsupportedError, match="choose another"):
        export.to_frontend(replace(wgrad, tensors=(replace(wgrad.tensors[0], uid=taken), *wgrad.tensors[1:])))


def test_an_operand_that_the_caller_cannot_bind_is_refused(wgrad):
    (launch,) = wgrad.steps[0].launches
    with pytest.raises(UnsupportedError, match="`part`, a view"):
        export.to_frontend(with_step(wgrad, launches=(launch.renamed({"x": "part"}),)))


def test_export_replaces_an_earlier_blob_and_no_other_file(wgrad, run, tmp_path):
    assert [run(wgrad).exit_code, run(wgrad).exit_code] == [0, 0]
    source = (GRAPHS / "wgrad_stem.yaml").read_bytes()
    for name, content in {
        "g.yaml": source,
        "g.json": b'{"json_version": "1.0"}',
        "b.plan": plan_file.encode(wgrad),
    }.items():
        (tmp_path / name).write_bytes(content)
        (tmp_path / f"{name}.bin").symlink_to(name)
        for output in (name, f"{name}.bin"):
            result = run(wgrad, output)
            assert result.exit_code == 2 and "is not a blob" in result.stderr
            assert (tmp_path / name).read_bytes() == content


def test_export_never_replaces_the_plan(wgrad, run, tmp_path):
    assert run(wgrad, "a.plan").exit_code == 2 and plan_file.read(tmp_path / "a.plan").name == wgrad.name
