"""`cudnn-compile run`."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import click

from cudnn_compile import api, arrays
from cudnn_compile.cli.caching import cache_options, chosen_cache
from cudnn_compile.cli.compiling import Progress
from cudnn_compile.cli.drawing.picture import heading
from cudnn_compile.cli.options import set_option, single_option
from cudnn_compile.diagnostics import InstallationError, UsageError
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph, Tensor
from cudnn_compile.pipeline.building import CompileInput
from cudnn_compile.plan import plan_file
from cudnn_compile.plan.steps import Step
from cudnn_compile.reference.conversion import Array
from cudnn_compile.reference.debugging import Run
from cudnn_compile.runtime.plan import Plan
from cudnn_compile.runtime.size_reader import SizeReader
from cudnn_compile.sizes import varies
from cudnn_compile.sizes.bands import show_setting
from cudnn_compile.spec import GraphFile

_FILE = click.Path(dir_okay=False, path_type=Path)


def _check_dumped(graph: Graph, names: Sequence[str]) -> None:
    for name in names:
        if name not in graph.producers:
            reason = "is not computed by a node" if name in graph.tensors else "is not a tensor of the graph"
            raise UsageError(f"--dump: `{name}` {reason}; `cudnn-compile infer` lists the tensors")


def _as_output(tensor: Tensor) -> Tensor:
    """Neither file format has INT4."""
    return replace(tensor, role="output", dtype=DType.INT8 if tensor.dtype is DType.INT4 else tensor.dtype)


def _read_inputs(paths: Sequence[Path], graph: Graph, file: GraphFile) -> tuple[Graph, Mapping[str, Array]]:
    """The graph with the sizes of the data, if it has ranges, and the data."""
    if graph.band is None:
        return graph, arrays.read_inputs(paths, graph)
    varying = {tensor.name: tensor for tensor in graph.having("input") if varies(*tensor.dim)}
    shapes = arrays.shapes_in(paths, varying)
    if shapes.keys() != varying.keys():
        return graph.typical, arrays.read_inputs(paths, graph.typical)  # which names the inputs that are missing
    setting = SizeReader(graph.band, varying).read(shapes.__getitem__)
    file.resolve({**graph.params, **setting}, fixed=True)  # a `value` may be invalid at this setting alone
    fixed = graph.at(setting)
    for name, shape in shapes.items():
        if shape != fixed.tensors[name].dim:
            raise UsageError(
                f"`{name}` has shape {list(shape)}, but the graph declares {list(varying[name].dim)}, "
                f"which is {list(fixed.tensors[name].dim)} where the inputs give {show_setting(setting)}"
            )
    return fixed, arrays.read_inputs(paths, fixed)


def _open_plan(source: Path, params: Mapping[str, int], cache: bool | Path) -> Plan:
    try:
        from cudnn_compile.cuda import driver

        driver.gpu_count()
    except InstallationError as error:
        raise InstallationError(f"{error}; --reference evaluates on the CPU") from None
    with Progress():
        if plan_file.is_plan(source):
            return api.load(source, cache=cache)
        return api.compile(source, params=params, cache=cache)


def _findings(run: Run, outputs: Mapping[str, Array], steps: Sequence[Step]) -> Iterator[str]:
    for verdict, finding in (("is wrong", run.first_wrong()), ("gives NaN", run.first_nan(outputs))):
        if finding:
            node, name, problem = finding
            places = [
                f"step {number}, {step.engine}" for number, step in enumerate(steps, 1) if node.name in step.nodes
            ]
            where = "; ".join([heading(node), *places])
            yield f"`{node.name}` ({where}) is the first node that {verdict}, in `{name}`: {problem}"


@click.command()
@click.argument("source", metavar="GRAPH|PLAN", type=_FILE)
@click.option(
    "--inputs",
    metavar="PATH",
    required=True,
    multiple=True,
    type=click.Path(path_type=Path),
    help="A .npz or .safetensors file, keyed by tensor name, or a folder of shards. May be repeated.",
)
@single_option(
    "-o", "--output", metavar="FILE", required=True, type=_FILE, help="The .npz or .safetensors file to write."
)
@click.option("--reference", "on_cpu", is_flag=True, help="Evaluate on the CPU, in float64.")
@click.option("--dump", metavar="TENSOR", multiple=True, help="Also write this virtual tensor. May be repeated.")
@click.option("--check", is_flag=True, help="Compare with the reference, and name the first node that is wrong or NaN.")
@set_option
@cache_options
def command(
    source: Path,
    inputs: tuple[Path, ...],
    output: Path,
    on_cpu: bool,
    dump: tuple[str, ...],
    check: bool,
    params: dict[str, int],
    cache_dir: Path | None,
    no_cache: bool,
) -> None:
    """Run a graph or a plan on data in logical shape. In .npz, BFLOAT16 and FP8 travel as float32.

    The parameters under `ranges` are read from the data's shapes.
    """
    cache = chosen_cache(cache_dir, no_cache)
    arrays.check_destination(output, [source, *inputs])
    graph_source = CompileInput(source)
    graph = graph_source.resolve(params)
    _check_dumped(graph, dump)
    graph, values = _read_inputs(inputs, graph, graph_source.file)
    written = [*(tensor.name for tensor in graph.having("output")), *dump]
    run = Run(graph, values, watches_nan=check)
    steps: Sequence[Step] = ()
    if on_cpu:
        results = run.values_of(written)
    else:
        with _open_plan(source, params, cache) as plan:
            from cudnn_compile.pipeline import observing, running

            if dump or check:
                run = Run(graph, values, observing.observe(plan, graph, values))
                steps = plan.content.at(graph.params).steps
                results = run.values_of(written)
            else:
                results = running.run_on_host_arrays(plan, values)
    dumped = {name: _as_output(graph.tensors[name]) for name in dump}
    arrays.write_outputs(output, replace(graph, tensors={**graph.tensors, **dumped}), results)
    if check:
        findings = list(_findings(run, {t.name: results[t.name] for t in graph.having("output")}, steps))
        passed = "no output holds NaN" if on_cpu else "every step agrees with the reference, and no output holds NaN"
        click.echo("\n".join(findings) or passed)
        sys.exit(1 if findings else 0)
