"""Running a plan step by step, to see the tensors that pass between its steps."""

from collections.abc import Mapping

from cudnn_compile import spec
from cudnn_compile.cuda import driver
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph, Tensor
from cudnn_compile.pipeline.building import as_placed
from cudnn_compile.pipeline.running import at_sizes_of, download, run_on_host_arrays, uploaded
from cudnn_compile.plan.plan_file import PlanFile
from cudnn_compile.plan.steps import Executable
from cudnn_compile.reference.conversion import Array
from cudnn_compile.reference.debugging import Stored
from cudnn_compile.runtime.plan import Plan
from cudnn_compile.runtime.view import View


def _virtual_tensors(graph: Graph, content: PlanFile) -> dict[str, Tensor]:
    """The graph's virtual tensors as the plan names and lays them out. Empty if that is not known."""
    compiled = spec.load(content.compiled_graph) if content.compiled_graph else graph
    if (placed := as_placed(content)) is None:
        return {}
    results = {node.name: node.outputs for node in compiled.nodes}
    in_plan = {name: results[node.name][port] for node in graph.nodes for port, name in node.outputs.items()}
    # No kernel writes INT4, so such a tensor is a view of an input, and the reference has it exactly.
    names = (tensor.name for tensor in graph.having("virtual") if tensor.dtype is not DType.INT4)
    return {name: placed.tensors[in_plan[name]] for name in names if in_plan[name] in placed.tensors}


def _complete_after(content: PlanFile) -> dict[str, int]:
    """For each tensor that a launch names: the last step that writes it, or else the one before its first reader."""
    steps: dict[str, int] = {}
    for number, step in enumerate(content.steps, 1):
        for launch in step.launches:
            steps.update({name: number - 1 for name in launch.tensors if name not in steps})
            steps.update(dict.fromkeys(launch.writes, number))
    return steps


def observe(plan: Plan, graph: Graph, inputs: Mapping[str, Array], ordinal: int = 0) -> dict[str, Stored]:
    """Runs the plan's own launches, and returns its outputs and each of the graph's tensors that it stores."""
    resident = plan.on_gpu(ordinal)  # which finishes an untuned plan
    if plan.content.has_runs:  # its steps show what lies between them, and a real call gives the outputs
        with Plan(plan.content.separately) as separate:
            by_step = observe(separate, graph, inputs, ordinal)
        outputs = run_on_host_arrays(plan, inputs, ordinal)
        return by_step | {name: by_step[name]._replace(values=values) for name, values in outputs.items()}
    content = at_sizes_of(plan.content, inputs)
    complete_after = _complete_after(content)
    virtual = _virtual_tensors(graph, content)
    stored = {}
    with uploaded(plan, inputs, ordinal) as given:
        memory = driver.Memory(driver.context(ordinal), content.workspace.size)
        arrays = {name: view.address for name, view in given.items() if isinstance(view, View)}
        addresses = content.workspace.locate(arrays, memory.address)
        for number, step in enumerate(content.steps, 1):
            resident.run_part(Executable.of([step], content.workspace), arrays, memory.address, given)
            for name, tensor in virtual.items():
                if complete_after.get(tensor.name) == number:
                    stored[name] = Stored(tensor, download(addresses[tensor.name], tensor), number)
        for tensor in graph.having("output"):
            number = complete_after.get(tensor.name, len(content.steps))
            stored[tensor.name] = Stored(tensor, download(addresses[tensor.name], tensor), number)
    return stored
