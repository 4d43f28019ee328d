import pytest


@pytest.fixture(autouse=True)
def _fresh_start():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


@pytest.fixture
def device(monkeypatch):
    """The CPU, with the reference for plans. tests/gpu runs some of the same tests with a fixture of its own."""
    from tests.dynamo import stand_ins

    stand_ins.run_the_reference(monkeypatch)
    return "cpu"
