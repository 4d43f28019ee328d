"""cudnn-frontend loads exported plans, and gets the reference's results."""

import numpy as np
import pytest

from cudnn_compile import reference, spec
from cudnn_compile.export import frontend as export
from cudnn_compile.pipeline import building
from cudnn_compile.tune.settings import Settings


def node(tag, inputs, outputs, **attributes):
    return {"tag": tag, "inputs": inputs, "outputs": outputs, **attributes}


NHWC = {"dim": [4, 32, 8, 8], "layout": "channels_last"}
GRAPHS = {
    "matmul_bias_gelu": (
        {"a": {"dim": [128, 64], "uid": 3}, "w": {"dim": [64, 128], "layout": "column_major"}, "bias": {"dim": [128]}},
        node("MATMUL", {"A": "a", "B": "w"}, {"C": "c"}),
        node("POINTWISE", {"IN_0": "c", "IN_1": "bias"}, {"OUT_0": "z"}, mode="ADD"),
        node("POINTWISE", {"IN_0": "z"}, {"OUT_0": "y"}, mode="GELU_FWD"),
    ),
    "rms_norm": (  # an epsilon so large that the result shows whether it travelled
        {"x": {"dim": [32, 256]}, "scale": {"dim": [1, 256]}, "eps": {"value": 0.5}, "y": {"uid": 1}},
        node("RMS_NORM", {"X": "x", "SCALE": "scale", "EPSILON": "eps"}, {"Y": "y"}, forward_phase="INFERENCE"),
    ),
    "wgrad": (
        {"x": NHWC, "dy": NHWC, "y": {"dim": [32, 32, 3, 3], "uid": 2**40}},
        node("CONV_WGRAD", {"X": "x", "DY": "dy"}, {"DW": "y"}, padding=[1, 1]),
    ),
    "host_scalar": (
        {"x": {"dim": [64, 64]}, "k": {"is_pass_by_value": True}},
        node("POINTWISE", {"IN_0": "x", "IN_1": "k"}, {"OUT_0": "y"}, mode="MUL"),
    ),
}


def graph_of(name):
    tensors, *nodes = GRAPHS[name]
    types = {"io_data_type": "HALF", "intermediate_data_type": "FLOAT"}
    return spec.load({"name": name, **types, "tensors": tensors, "nodes": nodes, "outputs": ["y"]})


@pytest.fixture(scope="module")
def pools(gpu):
    with building.open_pools() as pools:
        yield pools


@pytest.mark.parametrize("name", GRAPHS)
def test_the_frontend_runs_an_exported_plan(name, pools):
    torch, cudnn = pytest.importorskip("torch"), pytest.importorskip("cudnn", minversion="1.35")
    graph = graph_of(name)
    plan = building.build(graph, pools, Settings("heuristic", whole_graph=True))
    assert export.obstacle(plan) is None
    blob, tensors = export.to_frontend(plan)
    torch.manual_seed(0)
    pack = {}
    for uid, t in tensors.items():
        where = "cpu" if t.role == "scalar" else "cuda"
        pack[uid] = torch.empty_strided(t.dim, t.stride, dtype=getattr(torch, t.dtype.array_name), device=where)
        pack[uid].normal_()
    inputs = {t.name: pack[uid].cpu().numpy() for uid, t in tensors.items() if t.role != "output"}

    handle = cudnn.create_handle()
    loaded = cudnn.pygraph(handle=handle)
    loaded.deserialize(handle, blob)
    assert loaded.get_workspace_size() == plan.workspace.size
    loaded.execute(pack, torch.empty(max(plan.workspace.size, 1), dtype=torch.uint8, device="cuda"), handle=handle)
    torch.cuda.synchronize()

    (result,) = (pack[uid].double().cpu().numpy() for uid, t in tensors.items() if t.role == "output")
    expected = reference.evaluate(graph, inputs)["y"].astype(np.float64)
    error = np.linalg.norm(result - expected) / np.linalg.norm(expected)
    assert error < 1e-3, f"{plan.steps[0].engine}: relative error {error}"
