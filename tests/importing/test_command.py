"""`cudnn-compile import`."""

import numpy as np
import pytest
import safetensors.numpy
from click.testing import CliRunner

from cudnn_compile import reference, spec
from cudnn_compile.cli import main


def call(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def test_other_commands_name_import(tmp_path):
    (tmp_path / "m.onnx").write_bytes(b"\x08")
    assert "cudnn-compile import" in call("validate", tmp_path / "m.onnx").output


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
        assert call("import", tmp_path / "m.onnx", "-o", tmp_path, "--set", f"N={size}").exit_code == 0
    inputs = {"x": [[1, 2]], **safetensors.numpy.load_file(tmp_path / "m.safetensors")}
    assert reference.evaluate(spec.load(tmp_path / "m.yaml"), inputs)["y"].tolist() == [[2, 6]]


def test_an_exported_program_becomes_a_graph_and_weights(tmp_path):
    torch = pytest.importorskip("torch")
    model, x = torch.nn.Linear(3, 2), torch.ones(4, 3)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "m.pt2")
    assert call("import", tmp_path / "m.pt2", "-o", tmp_path).exit_code == 0
    inputs = {"input": x.numpy(), **safetensors.numpy.load_file(tmp_path / "m.safetensors")}
    (found,) = reference.evaluate(spec.load(tmp_path / "m.yaml"), inputs).values()
    np.testing.assert_allclose(found, model(x).detach().numpy(), atol=1e-6)
