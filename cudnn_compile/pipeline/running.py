"""Running a plan on arrays in host memory."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from cudnn_compile.arrays import elements_in, laid_out
from cudnn_compile.cuda import driver
from cudnn_compile.ir import Tensor
from cudnn_compile.plan.plan_file import PlanFile
from cudnn_compile.reference.conversion import Array
from cudnn_compile.runtime.plan import Plan
from cudnn_compile.runtime.size_reader import SizeReader
from cudnn_compile.runtime.view import View


def at_sizes_of(content: PlanFile, inputs: Mapping[str, Array]) -> PlanFile:
    """The plan with fixed sizes: those of these inputs, if it has ranges."""
    if content.ranges is None:
        return content
    reader = SizeReader(content.ranges, {tensor.name: tensor for tensor in content.tensors})
    return content.at(reader.read(lambda name: np.shape(inputs[name])))


@contextmanager
def uploaded(plan: Plan, inputs: Mapping[str, Array], ordinal: int) -> Iterator[dict[str, Any]]:
    """What `execute` takes: copies of `inputs`, which are in logical shape, and memory for the outputs."""
    given: dict[str, Any] = {}
    # The copies and the launch are all on the default stream, which orders them.
    with driver.context(ordinal) as context, driver.capture_exempt():
        for tensor in (tensor for tensor in at_sizes_of(plan.content, inputs).tensors if tensor.name in plan.tensors):
            name, passed = tensor.name, tensor.as_passed
            if tensor.role == "scalar":
                value = np.asarray(inputs[name])
                given[name] = (value.astype(np.float64) if tensor.dtype.is_float else value).item()
                continue
            memory = driver.Memory(context, tensor.nbytes + tensor.alignment)
            address = memory.address + -memory.address % tensor.alignment
            given[name] = View(address, passed.dim, passed.stride, passed.dtype.array_name, ordinal, memory)
            if tensor.role == "input":
                host = laid_out(tensor, inputs[name])
                driver.upload(address, host.ctypes.data, host.nbytes)
        yield given


def download(address: int, tensor: Tensor) -> Array:
    """A tensor's elements, in logical shape and in its storage type."""
    host = np.frombuffer(driver.download(address, tensor.nbytes), np.uint8)
    return elements_in(host, tensor).copy().view(tensor.dtype.array_name)


def run_on_host_arrays(plan: Plan, inputs: Mapping[str, Array], ordinal: int = 0) -> dict[str, Array]:
    """Copies `inputs` to the GPU, runs the plan, and returns its outputs."""
    with uploaded(plan, inputs, ordinal) as given:
        plan.execute(given)
        outputs = (tensor for tensor in at_sizes_of(plan.content, inputs).tensors if tensor.role == "output")
        return {tensor.name: download(given[tensor.name].address, tensor) for tensor in outputs}
