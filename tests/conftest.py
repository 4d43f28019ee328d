import shutil
import uuid

import pytest
from hypothesis import settings

from cudnn_compile.diagnostics import InstallationError
from tests import emulator

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _cache_of_wide_fixtures(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDNN_COMPILE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield tmp_path_factory.mktemp("caches")


@pytest.fixture(autouse=True)
def user_cache(_cache_of_wide_fixtures):
    """A folder of this test's own, not yet made, in place of the user's cache."""
    folder = _cache_of_wide_fixtures / uuid.uuid4().hex
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDNN_COMPILE_CACHE_DIR", str(folder))
        yield folder


@pytest.fixture(scope="session")
def libraries():
    """Skips the test without cuDNN and NVRTC."""
    from cudnn_compile.cuda import cudnn, nvrtc

    try:
        cudnn.library_path(), nvrtc.version()
    except InstallationError as error:
        pytest.skip(f"needs cuDNN and NVRTC: {error}")


@pytest.fixture
def install_cudnn(monkeypatch):
    """A call that makes this process see another version of cuDNN or, given None, no cuDNN at all."""
    from cudnn_compile.cuda import cudnn, cudnn_backend

    def missing():
        raise InstallationError("cuDNN 9 was not found")

    def install(version):
        monkeypatch.setattr(cudnn, "version", (lambda: version) if version else missing)
        if version is None:
            monkeypatch.setattr(cudnn_backend, "_load", missing)

    return install


def _first_gpu():
    from cudnn_compile.cuda import driver

    return driver.context(0)


@pytest.fixture(scope="session")
def gpu():
    """The first GPU's context. Skips the test where there is none."""
    if emulator.is_plugged_in():
        pytest.skip("needs a GPU: this one is emulated")
    try:
        return _first_gpu()
    except InstallationError as error:
        pytest.skip(f"needs a GPU: {error}")


@pytest.fixture(scope="module")
def machine():
    """The first GPU's context, or else the emulator's, which this module's tests and subprocesses see from now on."""
    pytest.importorskip("cuda.bindings")
    try:
        real = _first_gpu()
    except InstallationError:
        real = None
    if real:
        yield real
    elif shutil.which("g++"):
        with emulator.plugged_in():
            yield _first_gpu()
    else:
        pytest.skip("needs a GPU, or g++ to emulate one")


@pytest.fixture(scope="module")
def pools(machine):
    """Builds and judges candidates on `machine`."""
    from cudnn_compile.pipeline import building

    with building.open_pools() as opened:
        yield opened


@pytest.fixture(scope="module")
def for_h100(libraries):
    """Builds candidates for an H100 that is not here, with the real cuDNN and NVRTC."""
    from cudnn_compile.pipeline import building

    with building.open_pools("h100") as opened:
        yield opened
