"""`cudnn-compile import`."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from click.testing import CliRunner

import cudnn_compile
from cudnn_compile import UsageError, reference, spec
from cudnn_compile.cli import main
from tests import test_docs
from tests.test_docs import folder  # noqa: F401 (a fixture)


def call(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


@pytest.mark.parametrize("command", ["validate", "infer", "inspect", "bench"])
@pytest.mark.parametrize("name", ["m.onnx", "m.pt2"])
def test_other_commands_name_import(tmp_path, command, name):
    (tmp_path / name).write_bytes(b"\x08")
    assert "cudnn-compile import" in call(command, tmp_path / name).output


def test_compiling_a_module_names_import():
    with pytest.raises(UsageError, match=r"torch\.compile.*cudnn-compile import"):
        cudnn_compile.compile(pytest.importorskip("torch").nn.ReLU())


def test_a_checkpoint_is_not_replaced(tmp_path):
    safetensors.numpy.save_file({"w": np.ones(2)}, tmp_path / "m.safetensors")
    assert "exists and is not" in call("import", tmp_path / "m.onnx", "-o", tmp_path).output


def test_an_onnx_file_becomes_a_graph_and_weights(tmp_path):
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 8, opset_import: ["" : 17]>
        g (float[N, 2] x) => (float[N, 2] y) <float[2] w = {2, 3}> { y = Mul(x, w) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    assert "Params: N=1" in call("import", tmp_path / "m.onnx", "-o", tmp_path).output
    for size in (3, 1):
        (tmp_path / "m.yaml").write_bytes((tmp_path / "m.yaml").read_bytes().replace(b"\n", b"\r\n"))
        assert call("import", tmp_path / "m.onnx", "-o", tmp_path, "--set", f"N={size}").exit_code == 0
    inputs = {"x": [[1, 2]], **safetensors.numpy.load_file(tmp_path / "m.safetensors")}
    assert reference.evaluate(spec.load(tmp_path / "m.yaml"), inputs)["y"].tolist() == [[2, 6]]
    edited = (tmp_path / "m.yaml").read_text().replace("MUL", "ADD")
    (tmp_path / "m.yaml").write_text(edited)
    assert "exists and is not" in call("import", tmp_path / "m.onnx", "-o", tmp_path).output
    assert (tmp_path / "m.yaml").read_text() == edited


def test_an_exported_program_becomes_a_graph_and_weights(tmp_path):
    torch = pytest.importorskip("torch")
    model, x = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)), torch.ones(7, 3)
    model[1].weight = model[0].weight
    program = torch.export.export(model, (x[:4],), dynamic_shapes=({0: torch.export.Dim("rows", max=8)},))
    torch.export.save(program, tmp_path / "m.pt2")
    assert call("import", tmp_path / "m.pt2", "-o", tmp_path).exit_code == 0
    inputs = {"input": x.numpy(), **safetensors.numpy.load_file(tmp_path / "m.safetensors")}
    assert inputs.keys() == {"input", "0.weight", "0.bias", "1.bias"}
    assert "its range is 1 to 8" in call("validate", tmp_path / "m.yaml", "--set", "input_0=9").output
    (found,) = reference.evaluate(spec.load(tmp_path / "m.yaml").at({"input_0": 7}), inputs).values()
    np.testing.assert_allclose(found, model(x).detach().numpy(), atol=1e-6)


def test_a_bounded_dimension_is_a_range_if_it_can_vary(tmp_path):
    torch = pytest.importorskip("torch")
    bounds = {0: torch.export.Dim("batch", min=3, max=9), 2: torch.export.Dim("length", max=50)}

    class Correlation(torch.nn.Module):
        def forward(self, input):
            channels_first = input.transpose(1, 2)
            return torch.nn.functional.conv1d(channels_first, channels_first[:1])

    program = torch.export.export(Correlation(), (torch.ones(4, 2, 7),), dynamic_shapes=(bounds,))
    torch.export.save(program, tmp_path / "m.pt2")
    output = call("import", tmp_path / "m.pt2", "-o", tmp_path).output
    assert "Ranges: input_0=3:9\n" in output and "Each value of input_2 needs a plan of its own" in output
    for ranges, found in ({"input_0": (1, 5)}, {"input_0": [3, 5]}), ({"input_0": (4, 4)}, None):
        assert cudnn_compile.import_model(tmp_path / "m.pt2", ranges=ranges).document.get("ranges") == found
    assert (
        "`input_2` cannot have a range"
        in call("import", tmp_path / "m.pt2", "-o", tmp_path, "--range", "input_2=2:9").output
    )


def test_an_onnx_dimension_is_given_its_range(tmp_path):
    onnx = pytest.importorskip("onnx")
    text = '<ir_version: 8, opset_import: ["" : 17]> g (float[N, 2] x) => (float[N, 2] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    for options, message in {
        "": "Params: N=1\n",
        "--range N=4:64": "Params: N=4\nRanges: N=4:64\n",
        "--range N=4": "NAME=LEAST:MOST",
        "--range N=0:4": "1 <= least <= most",
        "--range M=1:4": "no dimension `M`",
        "--range N=1:4 --set N=5": "set to 5, but its range is 1 to 4",
    }.items():
        assert message in call("import", tmp_path / "m.onnx", "-o", tmp_path, *options.split()).output


def run_tutorial(on_gpu):
    """Its blocks that need PyTorch, which are illustrations to `test_docs.py`."""
    page = Path("tutorial.md")
    text = (test_docs.ROOT / "docs" / page).read_text("utf-8")
    page.write_text(text.replace(" illustration with-", " with-"), "utf-8")
    blocks = [block for block in test_docs.blocks_of(page) if "with-pytorch" in block.words]
    assert len(blocks) == 7
    test_docs.run_blocks(block for block in blocks if on_gpu or "gpu" not in block.words)


@pytest.mark.usefixtures("folder")
def test_the_tutorial_imports_a_model():
    pytest.importorskip("torch")
    run_tutorial(on_gpu=False)
