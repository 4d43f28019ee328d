import textwrap

import pytest

from cudnn_compile import spec
from cudnn_compile.diagnostics import GraphError


@pytest.fixture
def write(tmp_path):
    """Writes text or bytes to a file, and gives its path."""

    def write(content, name="graph.yaml"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(textwrap.dedent(content).encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def check(write):
    """Every diagnostic of a dict, or of a file with this content."""

    def check(content, name="graph.yaml"):
        try:
            return spec.GraphFile(content if isinstance(content, dict) else write(content, name)).check()
        except GraphError as error:
            return list(error.diagnostics)

    return check


@pytest.fixture
def expect_one_fault(check):
    """Asserts that a graph has just this fault, and that loading it raises the same."""

    def expect(graph, code, words):
        faults = check(graph)
        assert [fault.code for fault in faults] == [code]
        assert words in str(faults[0])
        if faults[0].severity == "error" and "sweep" not in graph:
            with pytest.raises(GraphError) as raised:
                spec.load(graph)
            assert list(raised.value.diagnostics) == faults

    return expect
