"""Compiling exports, and running them on the GPU or on the emulator."""

from contextlib import contextmanager

import numpy as np

from benchmarks.export import CArray, Created, Export, driver_library
from cudnn_compile import Plan
from cudnn_compile.cuda import driver
from cudnn_compile.pipeline.running import at_sizes_of, download, uploaded
from tests import emulator
from tests.emulator import c_library
from tests.plans import assert_right
from tests.random_graphs import random_inputs
from tests.weights import save, weights_among


def driver_path():
    return c_library.path() if emulator.is_plugged_in() else driver_library()


def exported(content, folder, flags=("-O0",), libraries=(), **options):
    folder.mkdir(exist_ok=True)
    return Export(content, folder, [*libraries, driver_path()], flags, **options)


def host_weights(whole, inputs):
    return [CArray.on_host(name, values) for name, values in weights_among(whole, inputs).items()]


class Memory:
    """A call's tensors on the GPU. `views` is what Python's `execute` takes, and `given` what `Created.run` does."""

    def __init__(self, model, inputs, in_place=False):
        fixed = at_sizes_of(model.content, inputs)
        tensors = {tensor.name: tensor for tensor in fixed.tensors}
        self._outputs = [tensor for tensor in fixed.tensors if tensor.role == "output"]
        with uploaded(model, inputs, 0) as views:
            self.views = views
            driver.context(0).synchronize()  # for the streams that do not wait for the default one
        for tensor in self._outputs if in_place else ():
            if tensor.alias and tensors[tensor.alias].nbytes >= tensor.nbytes:
                views[tensor.name] = views[tensor.name]._replace(address=views[tensor.alias].address)
        self.given = {name: getattr(view, "address", view) for name, view in views.items()}
        self.params = {name: fixed.params[name] for name in model.ranges}
        self._workspace = driver.Memory(driver.context(0), model.workspace_bytes)
        self.workspace = self._workspace.address

    def results(self):
        with driver.context(0) as context:
            context.synchronize()
            return {tensor.name: download(self.given[tensor.name], tensor) for tensor in self._outputs}

    def run(self, created, stream=0):
        created.run(self.given, self.params, self.workspace, stream)


@contextmanager
def both_runtimes(export, whole, inputs, folder):
    """The plan with its weights, in Python and in C."""
    checkpoint = save(folder / "weights.safetensors", weights_among(whole, inputs))
    with Plan(export.content) as plan, plan.with_weights(checkpoint) as model, Created(export) as created:
        created.set_weights(host_weights(whole, inputs))
        yield model, created


def assert_same_bits(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, values in ours.items():
        np.testing.assert_array_equal(*(each.view(f"u{each.itemsize}") for each in (values, theirs[name])), name)


def assert_runs_as_python_does(content, whole, folder, settings=({},), inputs=None, flags=("-O0",), same_bits=True):
    """At each setting: twice, of which the second is a CUDA graph, and then on other memory, in place."""
    inputs = inputs or random_inputs(whole.typical, 0)
    weights = {tensor.name: inputs[tensor.name] for tensor in whole.having("input") if tensor.weight}
    export = exported(content, folder, flags)
    with both_runtimes(export, whole, inputs, folder) as (model, created):
        workspace = driver.Memory(driver.context(0), model.workspace_bytes)
        for setting in settings:
            fixed = whole.at(setting) if setting else whole
            inputs = random_inputs(fixed, 0) | weights if setting else inputs
            in_python, apart, in_place = (Memory(model, inputs, in_place) for in_place in (False, False, True))
            model.execute(in_python.views)
            assert_right(fixed, inputs, in_python.results())
            for memory in (apart, apart, in_place):
                created.run(memory.given, memory.params, workspace.address)
                if same_bits:
                    assert_same_bits(memory.results(), in_python.results())
                else:
                    assert_right(fixed, inputs, memory.results())
    return export
