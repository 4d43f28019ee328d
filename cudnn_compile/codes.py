"""The codes of a graph's diagnostics. A code never changes its meaning; `docs/diagnostics.md` is made from this."""

from enum import Enum
from typing import Literal


class Code(Enum):
    """`str(code)` is what users see, such as `unknown-key`."""

    ENCODING = "error", "The file is not UTF-8 text."
    SYNTAX = "error", "The file is not well-formed YAML or JSON, or uses a YAML feature that graphs have no use for."
    LIMIT = "error", "The file or a value in it is past a stated limit."
    NOT_A_GRAPH = "error", "The file is empty, or holds something other than a graph."
    DUPLICATE_KEY = "error", "A mapping has the same key twice."
    UNKNOWN_KEY = "error", "A key is not part of the format."
    MISSING_KEY = "error", "A required key or attribute is missing."
    CONFLICTING_KEYS = "error", "Two keys say the same thing, or cannot both hold."
    INVALID_VALUE = "error", "A value is of the wrong kind, out of range, or not one of the choices."
    INVALID_NAME = "error", "A name is empty, has control characters or, for a graph, cannot be a file name."
    INVALID_EXPRESSION = "error", "An integer expression is malformed, divides by zero or overflows."
    UNKNOWN_PARAMETER = "error", "An expression or the sweep names something that `params` lacks."
    UNKNOWN_TAG = "error", "A node's tag is not a supported node type."
    UNKNOWN_PORT = "error", "A node has a port that its tag, mode or phase does not take."
    MISSING_PORT = "error", "A node lacks a port that it needs."
    UNSUPPORTED_FEATURE = "error", "A cudnn-frontend file asks for something that cannot be honoured."
    DUPLICATE_NAME = "error", "Two nodes share a name, two tensors share a `uid`, or an output is listed twice."
    DUPLICATE_PLAN = "error", "Two graphs have the same name, so they would write the same plan file."
    UNDEFINED_TENSOR = (
        "error",
        "A tensor is read but neither declared nor written, or is an output that nothing writes.",
    )
    MULTIPLE_WRITERS = "error", "A tensor is written twice."
    CYCLE = "error", "Nodes depend on each other's results."
    MISSING_DIM = "error", "A tensor's dims are neither declared nor inferable."
    MISSING_TYPE = "error", "An input or output has no `data_type`, and the graph has no `io_data_type`."
    SHAPE_MISMATCH = "error", "The dims of a node's tensors do not fit each other or its attributes."
    DIM_CONFLICT = "error", "A declared `dim` differs from the inferred one."
    TYPE_MISMATCH = "error", "A data type or compute type is not one that its place allows."
    INVALID_CONSTANT = "error", "A constant does not fit its data type, or a scalar has more than one element."
    OVERLAPPING_STRIDES = "error", "The strides of a tensor that a node writes overlap or interleave."
    INVALID_ALIAS = "error", "An `alias` does not pair an output with an input of its own that is large enough."
    UNSUPPORTED_GRAPH = "error", "The graph is valid, but the `--target` device is too small or too old for it."
    UNUSED_TENSOR = "warning", "No node reads or writes a declared tensor."
    UNUSED_NODE = "warning", "No output depends on a node."
    UNUSED_ATTRIBUTE = "warning", "An attribute has no effect in its node's mode."
    UNUSED_PARAMETER = "warning", "The sweep varies a parameter that no expression uses."
    NO_TENSOR_CORES = "warning", "A FLOAT operand makes a 16-bit product several times slower."
    FORCED_REPACK = "warning", "A tensor's layout must be repacked before tensor cores can read it."
    NOTHING_NORMALIZED = "warning", "A norm's SCALE has one element, so each element is normalized by itself."
    CUT = "note", "Nodes cannot run as one step on the `--target` device."
    STEP = "note", "Nodes can run as one step, on the engines listed."
    NEEDS_DRIVER = "note", "A step or a cut on which cuDNN can give its verdict only where there is a CUDA driver."

    def __init__(self, severity: Literal["error", "warning", "note"], summary: str) -> None:
        self.severity = severity
        self.summary = summary

    def __str__(self) -> str:
        return self.name.lower().replace("_", "-")
