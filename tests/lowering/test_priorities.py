"""Which of cuDNN's configurations the default effort builds."""

from types import SimpleNamespace

from cudnn_compile import devices
from cudnn_compile.backends.cudnn.backend import CudnnBackend
from cudnn_compile.backends.interface import Priority
from cudnn_compile.cuda.cudnn import Engine
from cudnn_compile.passes.simplify import simplify
from tests.norm_graphs import example


def built_by_default(engines):
    toolchain = SimpleNamespace(device=devices.load_target("h100"), cudnn_engines=lambda description: (engines, None))
    offer = CudnnBackend().offer(simplify(example("dbn", N=4, C=64, H=14)), toolchain, lambda family: True)
    return [each.priority is not Priority.LAST_RESORT for each in offer.candidates]


def compiled(index, size, channels):
    return Engine(index, (("SIZE", size), ("CHANNELS", channels)), frozenset({"RUNTIME_COMPILATION"}))


def test_a_sole_engine_also_tries_the_knob_that_its_first_choices_leave_alike(libraries):
    engines = [compiled(0, size, channels) for channels in (3, 2) for size in (5, 8, 2, 1)]
    assert built_by_default(engines) == [True, True, True, False] * 2
    assert built_by_default([*engines, compiled(1, 0, 0)]) == [True] * 3 + [False] * 5 + [True]
