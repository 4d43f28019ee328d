"""Writes the files that are made from the source: `python -m docs.generate`. A test fails when one is out of date."""

import ast
import dataclasses
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from cudnn_compile import ops
from cudnn_compile.codes import Code
from cudnn_compile.ir import Shape
from cudnn_compile.ops.base import Op, Port, Ranges
from cudnn_compile.ops.modes import MODES
from cudnn_compile.ops.windows import Reals
from cudnn_compile.spec import limits
from cudnn_compile.spec.models import Attribute, attributes
from cudnn_compile.spec.schema import graph_schema

ROOT = Path(__file__).parents[1]
NOTICE = "<!-- Made from the source by `python -m docs.generate`. -->"


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (heading, ["---"] * len(heading), *rows)
    return "\n".join(f"| {' | '.join(cell.replace('*', chr(92) + '*') for cell in line)} |" for line in lines)


def page(title: str, *blocks: str) -> str:
    return "\n\n".join((NOTICE, f"# {title}", *blocks)) + "\n"


def port_row(port: Port, side: str) -> list[str]:
    default = "the compute type" if port.default_type == "compute" else port.default_type
    text = f"{port.description} Its type defaults to {default}." if default else port.description
    return [f"`{port.name}`", side + ", optional" * port.optional, text]


def attribute_row(name: str, attribute: Attribute) -> list[str]:
    kinds: dict[object, str] = {
        int: "integer",
        float: "number",
        bool: "true or false",
        Shape: "list of integers",
        Reals: "list of numbers",
        Ranges: "list of pairs",
        tuple(MODES): "[a mode](#pointwise-modes)",
    }
    default = {dataclasses.MISSING: "required", None: "", (): ""}.get(attribute.default, str(attribute.default))
    return [f"`{name}`", kinds.get(attribute.kind) or ", ".join(attribute.kind), default, attribute.description]


def node_section(op: type[Op]) -> list[str]:
    ports = [port_row(port, "input") for port in op.input_ports] + [
        port_row(port, "output") for port in op.output_ports
    ]
    blocks = [f"## {op.tag}", str(op.__doc__), table(["Port", "Side", "Tensor"], ports)]
    if rows := [attribute_row(*item) for item in attributes(op.tag).items()]:
        blocks.append(table(["Attribute", "Value", "Default", "Meaning"], rows))
    return blocks


def nodes() -> str:
    modes = (
        [
            f"`{name}`",
            str(mode.arity),
            mode.meaning,
            ", ".join(f"`{key}`" for key in mode.attributes),
            "yes" * mode.integer,
        ]
        for name, mode in MODES.items()
    )
    return page(
        "Nodes",
        "Every node has a `tag`, `inputs` and `outputs`, and may have a `name` and a `compute_data_type`. Tags, ports "
        "and choices may be in any letter case, and an integer or a number may be an "
        "[expression](graph-format.md#expressions). [The graph format](graph-format.md) has the rules for types.",
        *(block for op in ops.by_tag().values() for block in node_section(op)),
        "## Pointwise modes",
        "The operands a, b and c are `IN_0`, `IN_1` and `IN_2`. An exact mode stays in integers when all its operands "
        "are integers. Comparisons and logic give BOOLEAN.",
        table(["Mode", "Inputs", "Result", "Attributes", "Exact"], modes),
    )


def diagnostics() -> str:
    def codes(severity: str) -> str:
        rows = ([f"`{code}`", code.summary, code.remedy] for code in Code if code.severity == severity)
        return table(["Code", "Meaning", "Remedy"], rows)

    bounds = {
        "File size": f"{limits.FILE_BYTES // 2**20} MiB",
        "Nesting of lists and mappings": f"{limits.NESTING} levels",
        "Keys and values in a file": f"{limits.VALUES:,}",
        "Keys and values that aliases expand to": f"{limits.ALIASED_VALUES:,}",
        "Nodes, and the items of any list": f"{limits.NODES:,}",
        "Nesting of blocks": f"{limits.BLOCK_NESTING} levels",
        "What [blocks](blocks.md#limits) expand to": f"{limits.NODES:,} nodes; {limits.EXPANDED_VALUES:,} values",
        "A name": f"{limits.NAME_LENGTH} characters; {limits.GRAPH_NAME_BYTES} bytes for a graph's",
        "An expression": f"{limits.EXPRESSION_LENGTH:,} characters, with a 64-bit result",
        "A tensor": f"{limits.RANK} axes; 2^{limits.ELEMENTS.bit_length() - 1} elements, gaps included",
        "[Ranges](ranges.md)": f"{limits.RANGES} parameters, each up to {limits.RANGE_BOUND:,}",
        "A sweep": f"{limits.SWEEP_POINTS:,} points; {limits.SWEEP_NODES:,} nodes or tensors over all points",
    }
    return page(
        "Diagnostics",
        "`validate` reports every fault of every file, and is silent about what only follows from another fault. A "
        "code keeps its meaning in every release. A hint corrects a spelling, and never names another operation. "
        "[Validating in CI](ci.md) has the output formats.",
        "## Errors",
        codes("error"),
        "## Warnings",
        "A warning marks what is legal and probably unintended. It fails `validate` only with `--strict`.",
        codes("warning"),
        "## Notes",
        "`validate --target` says in notes how a graph would be cut. They never fail it.",
        codes("note"),
        "## Limits",
        "Past one of these, the code is `limit`. YAML text counts as one more value for each "
        f"{limits.CHARACTERS_A_VALUE} characters.",
        table(["What", "At most"], bounds.items()),
    )


def onnx_operators() -> str:
    """Reads the converters' registrations as text, so that it needs no `onnx`."""
    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("cudnn_compile/importing/onnx/*.py"))
    registrations = re.findall(r'^@converts\(.*\)$|^    "[A-Z][a-z]\w*": ', source, re.MULTILINE)
    names = sorted(re.findall(r'"(\w+)"', "".join(registrations)))
    return page(
        "ONNX operators",
        "These operators of opsets 7 to 29 have a converter:",
        ", ".join(f"`{name}`" for name in names) + ".",
        "So do these of onnxruntime's own, in the forms that its optimizers and quantizers write:",
        ", ".join(f"`{name}`" for name in sorted(re.findall(r'^@extends\(\s*"([\w.]+)"', source, re.MULTILINE))) + ".",
        "An operator that ONNX or the model defines as a function is translated by that definition. Inputs that set a "
        "shape, such as those of `Reshape` and `Slice`, must not depend on the values of the model's inputs; nor may "
        "the condition of an `If` or a `Loop`. Loops, `RNN`, `GRU` and `LSTM` are written out, for up to 4,096 steps. "
        "Any other operator, type or attribute value is refused by name.",
    )


def _registered(call: ast.AST) -> list[ast.expr | None]:
    """The names in a call of `converts`, or the keys in one of `converts_each`."""
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and call.func.id.startswith("converts")):
        return []
    return call.args[-1].keys if isinstance(call.args[-1], ast.Dict) else [*call.args]


def aten_operators() -> str:
    """Reads the converters' registrations from their source, so that it needs no PyTorch."""
    sources = (path.read_text(encoding="utf-8") for path in ROOT.glob("cudnn_compile/importing/aten/*.py"))
    texts = (text for source in sources for call in ast.walk(ast.parse(source)) for text in _registered(call))
    overloads = (name for text in texts if isinstance(text, ast.Constant) for name in str(text.value).split())
    names = {name.partition(".")[0].replace("::", ".") for name in overloads if not name.startswith("cudnn_compile")}
    differences = {
        "Random operators": "Draw from [our generator](rng.md): PyTorch's distributions, but not its numbers. "
        "`import` refuses them.",
        "A 16-bit intermediate": "May be [carried wider](numbers.md), unless the model casts it.",
        "A cast to FP8": "Gives the largest finite value for one that is too large.",
        "An index out of range, or an integer division by 0": "[Gives NaN or 0](indexing.md), and no error.",
        "Ties in `topk` and `sort`": "Go to the lowest index.",
        "Assertions on a tensor's values": "Are not checked.",
        "`empty`": "Gives zeros.",
    }
    return page(
        "ATen operators",
        "[`import`](importing.md) and the [`torch.compile` backend](pytorch.md) translate PyTorch programs in the same "
        "way. They follow PyTorch's type promotion, its truncating casts and its integers that wrap around. A FLOAT "
        "product may use TF32 only where `torch.backends` allows it.",
        "## Converters",
        ", ".join(f"`{name}`" for name in sorted(names, key=lambda name: (name.lstrip("_"), name))) + ".",
        "## Other operators",
        "An operator that PyTorch decomposes into those is translated too: most activations, losses and their "
        "gradients are. So are [FFTs, complex arithmetic and any operator on constants](importing.md#operators). "
        "Anything else is refused by name, such as matrix factorizations, sparse tensors, and shapes that depend on "
        "an input's values.",
        "## Differences from eager PyTorch",
        table(["What", "Here"], differences.items()),
    )


def generated() -> dict[Path, str]:
    return {
        ROOT / "schemas/graph.schema.json": json.dumps(graph_schema(), indent=2) + "\n",
        ROOT / "docs/nodes.md": nodes(),
        ROOT / "docs/diagnostics.md": diagnostics(),
        ROOT / "docs/aten.md": aten_operators(),
        ROOT / "docs/onnx.md": onnx_operators(),
    }


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, encoding="utf-8")
