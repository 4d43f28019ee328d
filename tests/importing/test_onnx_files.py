"""ONNX files: external data, and files that are damaged."""

import random
import tracemalloc

import numpy as np
import pytest

pytest.importorskip("onnx")

import onnx
import safetensors.numpy
from onnx import numpy_helper

from cudnn_compile import Error, UsageError, import_model
from tests.importing.test_command import call

TEXT = """<ir_version: 8, opset_import: ["" : 17]>
    g (float[n, 4] x) => (float[n, m] y) <int64[3] shape = {0, 2, -1}> {
    p = MatMul(x, w)  r = Reshape(p, shape)  s = Softmax <axis = 1> (r)  t = Transpose <perm = [0, 2, 1]> (s)
    y = Flatten(t) }"""


def model(columns=6):
    parsed, weight = onnx.parser.parse_model(TEXT), np.arange(4 * columns, dtype=np.float32).reshape(4, -1)
    parsed.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    return parsed, weight


def with_external_data(folder, **entries):
    """The model's path, and its weight. `entries` replace what the model says of where that lies."""
    parsed, weight = model()
    folder.mkdir()
    onnx.save(parsed, folder / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    for entry in parsed.graph.initializer[-1].external_data:
        entry.value = str(entries.get(entry.key, entry.value))
    (folder / "m.onnx").write_bytes(parsed.SerializeToString())
    return folder / "m.onnx", weight


def test_external_data_is_read_beside_the_model_or_beside_what_it_links_to(tmp_path):
    path, weight = with_external_data(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "m.data"):
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)
    found = [import_model(each).weights["w"] for each in (path, tmp_path / "snapshot/m.onnx")]
    (tmp_path / "blobs/m.data").write_bytes(bytes(weight.nbytes))  # what is in memory does not follow the file
    np.testing.assert_equal(found, [weight, weight])


@pytest.mark.parametrize("location", ["../other.data", "{}/other.data", "link"])
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    path, weight = with_external_data(tmp_path / "model", location=location.format(tmp_path))
    (tmp_path / "other.data").write_bytes(weight.tobytes())
    (tmp_path / "model/link").symlink_to(tmp_path / "other.data")
    with pytest.raises(UsageError, match="outside the model's folder"):
        import_model(path)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "gone.data"}, "gone.data, which holds the tensor 'w': there is no such file"),
        ({"offset": 4}, "ends before it does"),
        ({"offset": "four"}, "is damaged"),
        ({"length": 8}, "it has 8 bytes, and its dims need 96"),
    ],
)
def test_faulty_external_data_is_named(tmp_path, entries, message):
    with pytest.raises(UsageError, match=message):
        import_model(with_external_data(tmp_path / "model", **entries)[0])


def test_the_command_does_not_copy_the_weights(tmp_path):
    parsed, weight = model(columns=2**22)
    onnx.save(parsed, tmp_path / "m.onnx")
    tracemalloc.start()
    result = call("import", tmp_path / "m.onnx", "-o", tmp_path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert result.exit_code == 0
    assert peak < weight.nbytes / 2
    np.testing.assert_array_equal(safetensors.numpy.load_file(tmp_path / "m.safetensors")["w"], weight)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no graph"),
        (b"no model", "another format"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_a_file_that_is_no_model_is_named(tmp_path, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        import_model(tmp_path / "m.onnx")


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    content = model()[0].SerializeToString()
    for length in range(len(content)):
        (tmp_path / "m.onnx").write_bytes(content[:length])
        with pytest.raises(UsageError, match="cannot read"):
            import_model(tmp_path / "m.onnx")


def test_a_file_with_a_wrong_byte_is_imported_or_refused(tmp_path):
    content, rng, refused = model()[0].SerializeToString(), random.Random(0), 0
    for _ in range(400):
        damaged = bytearray(content)
        damaged[rng.randrange(len(content))] = rng.choice([0, 1, 2, 7, 127, 255, rng.randrange(256)])
        (tmp_path / "m.onnx").write_bytes(damaged)
        try:
            import_model(tmp_path / "m.onnx")
        except Error:
            refused += 1
    assert 100 < refused < 400
