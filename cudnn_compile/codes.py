"""The codes of a graph's diagnostics. A code never changes its meaning; `docs/diagnostics.md` is made from this."""

from enum import Enum
from typing import Literal


class Code(Enum):
    """A severity, a summary and a remedy. `str(code)` is what users see, such as `unknown-key`."""

    ENCODING = ("error", "The file is not UTF-8 or UTF-16 text.", "Save the file as UTF-8.")
    SYNTAX = (
        "error",
        "The file is not well-formed YAML or JSON, or uses a YAML feature that graphs have no use for.",
        "Correct the marked place. Indent with spaces, and keep one document in a file.",
    )
    LIMIT = (
        "error",
        "The file or a value in it is past a stated limit.",
        "Split the graph, or shorten the value that the message names.",
    )
    NOT_A_GRAPH = (
        "error",
        "The file is empty, or holds something other than a graph.",
        "Give it `nodes` and `outputs`, or move it out of the folder of graphs.",
    )
    DUPLICATE_KEY = ("error", "A mapping has the same key twice.", "Keep one of the two.")
    UNKNOWN_KEY = ("error", "A key is not part of the format.", "Correct its spelling, or remove it.")
    MISSING_KEY = ("error", "A required key or attribute is missing.", "Add the key that the message names.")
    CONFLICTING_KEYS = ("error", "Two keys say the same thing, or cannot both hold.", "Keep one of the two.")
    INVALID_VALUE = (
        "error",
        "A value is of the wrong kind, out of range, or not one of the choices.",
        "Give a value of the kind that the message names.",
    )
    INVALID_NAME = (
        "error",
        "A name is empty, has control characters or, for a graph, cannot be a file name.",
        "Use a printable name. A graph's has no slash and no leading dot.",
    )
    INVALID_EXPRESSION = (
        "error",
        "An expression is malformed, has no real result or overflows.",
        "Use `+ - * //` and brackets. Only a real number takes `/` and `sqrt`.",
    )
    UNKNOWN_PARAMETER = (
        "error",
        "An expression or the sweep names something that `params` lacks, or a block has no use for a parameter.",
        "Correct the name, or add it under `params` with a default.",
    )
    UNMET_REQUIREMENT = (
        "error",
        "The parameters do not satisfy a comparison under `requires`.",
        "Choose other values. An imported graph may hold for them if the model is imported at those sizes.",
    )
    CANNOT_VARY = (
        "error",
        "A parameter under `ranges` is used where one plan cannot serve all its values, or no input shows its value.",
        "Take the parameter out of `ranges`, or write the graph as the message says.",
    )
    UNKNOWN_TAG = (
        "error",
        "A node's tag is not a supported node type.",
        "Correct its spelling, or build the operation from supported nodes.",
    )
    UNKNOWN_BLOCK = (
        "error",
        "A node names a block that `blocks` lacks.",
        "Correct the name, or add the block under `blocks`.",
    )
    RECURSIVE_BLOCK = (
        "error",
        "A block uses itself, directly or through other blocks.",
        "Use `repeat` for copies in a row.",
    )
    UNKNOWN_PORT = (
        "error",
        "A node has a port that its tag, mode, phase or block does not take.",
        "Correct its spelling, or disconnect it.",
    )
    MISSING_PORT = (
        "error",
        "A node lacks a port that it needs.",
        "Connect a tensor to the port that the message names.",
    )
    UNSUPPORTED_FEATURE = (
        "error",
        "A cudnn-frontend file asks for something that cannot be honoured.",
        "Change the program that built the graph, and save its JSON again.",
    )
    DUPLICATE_NAME = (
        "error",
        "Two nodes share a name, two tensors cannot be told apart by name or `uid`, or an output is listed twice.",
        "Give each its own name or `uid`, and list each output once.",
    )
    DUPLICATE_PLAN = (
        "error",
        "Two graphs have the same name, so they would write the same plan file.",
        "Give one of them another `name`.",
    )
    UNDEFINED_TENSOR = (
        "error",
        "A tensor is read but neither declared nor written, or is an output that nothing writes.",
        "Correct the name, declare the tensor under `tensors`, or add the node that writes it.",
    )
    MULTIPLE_WRITERS = ("error", "A tensor is written twice.", "Give each result a name of its own.")
    CYCLE = (
        "error",
        "Nodes depend on each other's results.",
        "Give each result a name of its own. `alias` lets an output share an input's memory.",
    )
    MISSING_DIM = ("error", "A tensor's dims are neither declared nor inferable.", "Give the tensor a `dim`.")
    MISSING_TYPE = (
        "error",
        "An input or output has no `data_type`, and the graph has no `io_data_type`.",
        "Set `io_data_type`, or the tensor's `data_type`.",
    )
    SHAPE_MISMATCH = (
        "error",
        "The dims of a node's tensors do not fit each other or its attributes.",
        "Correct the dims or the attribute that the message names.",
    )
    DIM_CONFLICT = ("error", "A declared `dim` differs from the inferred one.", "Leave `dim` out to have it inferred.")
    TYPE_MISMATCH = (
        "error",
        "A data type or compute type is not one that its place allows.",
        "Declare an allowed type, or convert with a POINTWISE node of mode IDENTITY.",
    )
    INVALID_CONSTANT = (
        "error",
        "A constant does not fit its data type, or a scalar has more than one element.",
        "Give it a `data_type` that holds the value, and one element.",
    )
    OVERLAPPING_STRIDES = (
        "error",
        "The strides of a tensor that a node writes overlap or interleave.",
        "Make each axis step past the axes inside it, or use `layout`.",
    )
    INVALID_ALIAS = (
        "error",
        "An `alias` does not pair an output with an input of its own that is large enough.",
        "Name an input that is at least as large, and that no other output shares.",
    )
    UNSUPPORTED_GRAPH = (
        "error",
        "The graph is valid, but the `--target` device is too small or too old for it.",
        "Use smaller sizes, or another device.",
    )
    UNUSED_TENSOR = ("warning", "No node reads or writes a declared tensor.", "Connect it, or remove it.")
    UNUSED_NODE = ("warning", "No output depends on a node.", "List its result under `outputs`, or remove the node.")
    UNUSED_BLOCK = ("warning", "The graph does not use a block.", "Use it in a node, or remove it.")
    UNUSED_ATTRIBUTE = (
        "warning",
        "An attribute has no effect in its node's mode, or without `repeat`.",
        "Remove it, or change the node.",
    )
    UNUSED_PARAMETER = (
        "warning",
        "The sweep varies a parameter that no expression uses.",
        "Use it in an expression, or take it out of `sweep`.",
    )
    NO_TENSOR_CORES = (
        "warning",
        "A FLOAT operand makes a 16-bit product several times slower.",
        "Give both operands the same 16-bit type.",
    )
    FORCED_REPACK = (
        "warning",
        "A tensor's layout must be repacked before tensor cores can read it.",
        "Store the tensor in the layout that the message names.",
    )
    NOTHING_NORMALIZED = (
        "warning",
        "A norm's SCALE has one element, so each element is normalized by itself.",
        "Give SCALE the size of X on the axes to normalize.",
    )
    CUT = (
        "note",
        "Nodes cannot run as one step on the `--target` device.",
        "Nothing is needed. The message says what keeps the nodes apart.",
    )
    STEP = (
        "note",
        "Nodes can run as one step, on the engines listed.",
        "Nothing is needed. `compile --engine` picks among the engines.",
    )
    NEEDS_DRIVER = (
        "note",
        "A step or a cut on which cuDNN can give its verdict only where there is a CUDA driver.",
        "Compile on the GPU to get cuDNN's verdict.",
    )

    def __init__(self, severity: Literal["error", "warning", "note"], summary: str, remedy: str) -> None:
        self.severity = severity
        self.summary = summary
        self.remedy = remedy

    def __str__(self) -> str:
        return self.name.lower().replace("_", "-")
