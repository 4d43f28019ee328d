import shutil

import pytest


@pytest.fixture(scope="session")
def compilers():
    """Skips the test without gcc, g++ and cuda.h."""
    pathfinder = pytest.importorskip("cuda.pathfinder")
    if not (shutil.which("gcc") and shutil.which("g++")):
        pytest.skip("needs gcc and g++")
    if not pathfinder.find_nvidia_header_directory("cudart"):
        pytest.skip("needs cuda.h: pip install nvidia-cuda-runtime-cu12")


@pytest.fixture(scope="module")
def emulated(machine):
    """Skips the test on a real GPU."""
    from tests import emulator

    if not emulator.is_plugged_in():
        pytest.skip("watches the fake driver, and there is a real GPU")
