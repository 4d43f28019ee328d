"""The CPU in the GPU's place. From the addresses on, a plan is the reference, or runs on the emulator."""

import ctypes

import numpy as np

from cudnn_compile import reference
from cudnn_compile.dynamo import compiling, gpu
from cudnn_compile.pipeline.building import CompileInput
from cudnn_compile.reference.conversion import storage_type


class _Content:
    def __init__(self, document, options):
        self.graph = CompileInput(document, **options.of_compile).resolve()
        self.tensors = self.graph.having("input", "output")


class _ReferencePlan:
    prepared = prepared_from = ()

    def __init__(self, content, device, names):
        assert sorted(names) == sorted(tensor.name for tensor in content.tensors)
        self._graph, self._names = content.graph, names

    def sizes_of(self, setting):
        assert self._graph.band is None or setting in self._graph.band
        return setting

    def workspace_bytes_at(self, setting):
        return 64

    def launch(self, addresses, workspace, stream, setting):
        assert workspace and all(address % 16 == 0 for address in addresses)
        graph, located = self._graph.at(setting), dict(zip(self._names, addresses, strict=True))
        inputs = {t.name: _array_at(located[t.name], t).copy() for t in graph.having("input")}
        results = reference.evaluate(graph, inputs)
        for tensor in graph.having("output"):
            assert tensor.alias is None or located[tensor.alias] == located[tensor.name]
            _array_at(located[tensor.name], tensor)[...] = reference.to_storage(results[tensor.name], tensor.dtype)


def _array_at(address, tensor):
    dtype = np.dtype(storage_type(tensor.dtype))
    memory = (ctypes.c_char * tensor.nbytes).from_address(address)
    return np.ndarray(tensor.dim, dtype, memory, strides=[step * dtype.itemsize for step in tensor.stride])


def take_cpu_for_gpu(patch):
    """The emulator's kernels can then work on PyTorch's tensors."""
    patch.setattr(gpu, "is_gpu", lambda device: device.type == "cpu")
    patch.setattr(gpu, "stream_getter", lambda device: lambda: 0)
    patch.setattr(gpu, "free_bytes", lambda device: 2**32)
    patch.setattr(gpu, "check_is_not_capturing", lambda device, work: None)


def run_the_reference(patch):
    take_cpu_for_gpu(patch)
    patch.setattr(compiling, "compile_all", lambda documents, _, options: [_Content(d, options) for d in documents])
    patch.setattr(compiling, "load", _ReferencePlan)
