import copy
import json

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cudnn_compile import spec
from cudnn_compile.diagnostics import GraphError, UsageError
from cudnn_compile.dtypes import DType
from cudnn_compile.spec import expressions, limits
from cudnn_compile.spec.faults import Refusal
from cudnn_compile.spec.models import TensorModel

from .samples import FRONTEND, ROOT, SUITE, pointwise

EXAMPLE = ROOT / "graphs/examples/projection.yaml"
TEXT = EXAMPLE.read_text()
DATA = yaml.safe_load(TEXT)
fuzz = settings(derandomize=True, deadline=None, max_examples=300, suppress_health_check=list(HealthCheck))


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("yaml", "\ufeff" + TEXT.replace("\n", "\r\n")),
        ("yaml", f"---\n{TEXT}---\n"),
        ("yml", TEXT.replace("BFLOAT16", "bf16").replace("MATMUL", "MatMul").replace("SCALE", "scale")),
        ("yaml", TEXT.replace("1024", "1_024").replace("[1, T", "[1.0, T").replace("1e-5", "'0.00001'")),
        ("yaml", TEXT.replace("x: {", "x: &base {").replace("scale: {", "scale: {<<: *base, ")),
        ("yaml", json.dumps(DATA, indent="\t")),
        ("json", "\ufeff\t" + json.dumps(DATA | {"$schema": "a.json"}, indent="\t").replace("\n", "\r\n")),
        ("JSON", json.dumps(DATA, separators=(",", "\n:"))),
    ],
    ids=range(8),
)
def test_files_as_people_write_them(suffix, text, write):
    assert spec.load(write(text.encode(), f"größe/projection.{suffix}")) == spec.load(EXAMPLE)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize(
    ("suffix", "text"), [("yaml", TEXT), ("json", json.dumps(DATA, indent=2))], ids=["yaml", "json"]
)
def test_a_byte_order_mark_gives_the_encoding(encoding, suffix, text, write, check):
    text = "\ufeff" + text.replace("\n", "\r\n")
    assert spec.load(write(text.encode(encoding), f"projection.{suffix}")) == spec.load(EXAMPLE)
    faulty, name = text.replace("MATMUL", "行列😀"), f"faulty.{suffix}"
    (fault,) = check(faulty.encode(encoding), name)
    assert [fault] == check(faulty.encode(), name) and "行列😀" in fault.source_line


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("blank", ["\t", "  \t ", "\t# a note"])
def test_a_line_of_tabs_is_blank_wherever_it_is(blank, ending, write):
    lines = TEXT.splitlines()
    for at in range(len(lines) + 1):
        text = ending.join([*lines[:at], blank, *lines[at:]])
        assert spec.load(write(text.encode(), "projection.yaml")) == spec.load(EXAMPLE)


@pytest.mark.parametrize("name", ["on", "no", "1", "010", "1.0", "1e5", "true", "重み", "😀", "'null'", "'<<'"])
def test_a_name_is_its_text(name, write):
    graph = spec.load(write(TEXT.replace("  w:", f"  {name}:").replace("B: w", f"B: {name}")))
    assert graph.nodes[1].inputs["B"] == name.strip("'")
    assert spec.load(write(json.dumps(spec.to_document(graph)), "again.json")) == graph


def test_a_large_integer_constant_stays_exact(write):
    graph = pointwise("ABS", {"value": 2**63 - 1, "data_type": "int64"})
    tensor = spec.load(write(yaml.dump(graph))).tensors["in_0"]
    assert (tensor.value, tensor.dtype) == (2**63 - 1, DType.INT64)


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))


@pytest.mark.parametrize(
    ("name", "content", "place", "code", "words"),
    [
        ("a.yaml", "", (1, 1), "not-a-graph", "nothing"),
        ("a.json", "\n", (1, 1), "not-a-graph", "nothing"),
        ("a.json", b"\n [1]", (2, 2), "not-a-graph", "a list"),
        ("a.yaml", b"name: a\n# caf\xe9", (2, 6), "encoding", "0xe9"),
        ("a.yaml", "name: a\n# é".encode("utf-16") + b"!", (2, 4), "encoding", "0x21 is not UTF-16"),
        ("a.yaml", "name: é\nx: \0", (2, 4), "syntax", "U+0000"),
        ("a.yaml", "nodes:\n\t- a", (2, 1), "syntax", "tabs"),
        ("a.yaml", "nodes: [a\nname: b", (2, 5), "syntax", "line 1"),
        ("a.yaml", "name: a\n---\nname: b", (3, 1), "syntax", "second document"),
        ("a.yaml", "name: !!python/name:os.getcwd", (1, 7), "syntax", "tag"),
        ("a.yaml", "nodes: &a [*a]", (1, 12), "syntax", "anchor"),
        ("a.yaml", "[a]: b", (1, 1), "syntax", "a key"),
        ("a.yaml", "<<: 3", (1, 1), "syntax", "merges mappings"),
        ("a.json", '{\n"name": "a",}', (2, None), "syntax", "JSON"),
        ("a.json", '{"name": 1,\r\n\t"name": 2}', (2, 2), "duplicate-key", "line 1"),
        ("a.yaml", "[" * 40 + "]" * 40, (1, 33), "limit", "nesting"),
        ("a.yaml", "[" * 100_000, (1, None), "limit", "nesting"),
        ("a.json", "[" * 100_000, (1, 33), "limit", "nesting"),
        ("a.yaml", LAUGHS, (19, 18), "limit", "aliases"),
        ("a.yaml", TEXT.replace("3 * H", "1+" * 500 + "H"), (9, 19), "limit", "1,000 characters"),
        ("a.yaml", TEXT.replace("3 * H", "H / 2"), (9, 19), "invalid-expression", "`//`"),
        ("a.yaml", TEXT.replace("3 * H", "010"), (9, 19), "invalid-expression", "octal"),
        (".a.yaml", TEXT, (3, 1), "invalid-name", "stem"),
    ],
    ids=range(23),
)
def test_unreadable_files(name, content, place, code, words, check):
    (fault,) = (each for each in check(content, name) if each.code == code)
    assert fault.line == place[0]
    assert place[1] in (fault.column, None)  # None where it depends on the version of the parser
    assert words in str(fault)


@pytest.mark.parametrize(("limit", "value"), [("FILE_BYTES", 100), ("VALUES", 20), ("NODES", 1), ("SWEEP_NODES", 10)])
def test_limits(limit, value, check, monkeypatch):
    monkeypatch.setattr(limits, limit, value)
    assert [fault.code for fault in check(TEXT)] == ["limit"]


def test_a_missing_file_is_the_callers_fault(tmp_path):
    with pytest.raises(UsageError, match="cannot read"):
        spec.load(tmp_path / "absent.yaml")


def test_finding_graphs(write, tmp_path):
    files = [write("", name) for name in ("b.yaml", "a/c.JSON", "a/notes.txt", ".git/d.yml", "a/.e.yaml", "f/notes")]
    assert spec.find_graphs([tmp_path, files[0], files[2]]) == [files[1], files[0], files[2]]
    for path, words in ((tmp_path / "f", "no graph"), (tmp_path / "g", "does not exist")):
        with pytest.raises(UsageError, match=words):
            spec.find_graphs([path])


def assert_graph_or_diagnostics(source):
    try:
        file = spec.GraphFile(source)
        assert all(fault.line >= 1 and fault.column >= 1 and str(fault).encode() for fault in file.check())
        graph = file.resolve()
    except GraphError as error:
        assert error.diagnostics
    else:
        assert spec.load(json.loads(json.dumps(spec.to_document(graph), allow_nan=False))) == graph


PIECES = st.sampled_from([*"[]{}:,-&*!|>'\"#?%\t\n\r \\0é\x85\u2028", "<<: ", "&a ", "*a ", "---\n", "\\ud800", "null"])


@fuzz
@given(st.sampled_from([EXAMPLE, FRONTEND[0]]), st.data())
def test_any_text_gives_a_graph_or_diagnostics(write, path, data):
    text = path.read_text()
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(text)))
        text = text[:at] + data.draw(PIECES | st.text(max_size=4)) + text[at + data.draw(st.integers(0, 8)) :]
    assert_graph_or_diagnostics(write(text.encode(), f"graph{path.suffix}"))


@fuzz
@given(st.binary(max_size=40), st.sampled_from(["a.yaml", "a.json"]))
def test_any_bytes_give_diagnostics(check, content, name):
    assert check(content, name)


DOCUMENTS = [yaml.safe_load(path.read_text()) for path in SUITE + FRONTEND]
WORDS = [*TensorModel.model_fields, "axis", "seed", "padding", "name", "x", "y", "T", "INT8", "RNG", "GEN_INDEX"]
KEYS = st.sampled_from(WORDS) | st.text(max_size=3) | st.integers(-1, 9)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | KEYS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers(item)


@fuzz
@given(st.sampled_from(range(len(DOCUMENTS))), st.data())
def test_any_data_gives_a_graph_or_diagnostics(write, index, data):
    document = copy.deepcopy(DOCUMENTS[index])
    for _ in range(data.draw(st.integers(1, 3))):
        holder = data.draw(st.sampled_from([each for each in containers(document) if each]))
        keys = st.sampled_from(list(holder)) | KEYS if isinstance(holder, dict) else st.integers(0, len(holder) - 1)
        holder[data.draw(keys)] = data.draw(VALUES)
    assert_graph_or_diagnostics(document)
    assert_graph_or_diagnostics(write(json.dumps(document), "graph.json"))


ARITHMETIC = st.recursive(
    st.integers(0, 99).map(str) | st.sampled_from(["T", "größe"]),
    lambda inner: (
        st.tuples(inner, st.sampled_from(["+", " - ", "*", " // "]), inner).map("".join)
        | inner.map("({})".format)
        | inner.map("-{}".format)
    ),
    max_leaves=8,
)


@fuzz
@given(ARITHMETIC)
def test_expressions_mean_what_they_mean_in_python(text):
    params = {"T": 7, "größe": -3}
    try:
        expected = eval(text, {}, params)
    except ZeroDivisionError:
        with pytest.raises(Refusal, match="zero"):
            expressions.parse(text).evaluate(params)
    else:
        assert expressions.parse(text).evaluate(params) == expected


@fuzz
@given(st.text("+-*/()~ T019x_.²٣", max_size=12) | st.text(max_size=6))
def test_any_expression_gives_an_integer_or_a_refusal(text):
    try:
        expression = expressions.parse(text)
        assert isinstance(expression.evaluate(dict.fromkeys(expression.names, 2)), int)
    except Refusal as refusal:
        assert str(refusal.code) == "invalid-expression"
