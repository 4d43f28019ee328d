"""Short names for the tensors between nodes, after the modules that compute them."""

from collections import defaultdict
from collections.abc import Sequence

from cudnn_compile.importing.values import Value

_OF_A_WEIGHT: dict[str | None, str] = {"TRANSPOSE": "transposed", "RESHAPE": "reshaped"}
_TELLING_PORTS = ("Q", "K", "V", "Bias", "FREQS", "INV_VARIANCE")
_WORDS = {
    "IDENTITY": "cast",
    "BINARY_SELECT": "where",
    "GEN_INDEX": "arange",
    "CONV_FPROP": "conv",
    "SDPA": "attention",
}


def short_names(values: Sequence[Value]) -> dict[Value, str]:
    """`mlp.up` is what the module `mlp.up` returns, and `mlp.up.matmul` is a step in it.

    `values` has operands first. A value that the model has named itself is left out.
    """
    names: dict[Value, str] = {}
    roles: dict[Value, str] = {}
    members: dict[str, list[Value]] = defaultdict(list)
    returned: dict[str | None, set[Value]] = defaultdict(set)
    for value in values:
        if value.source and value.module is not None:
            members[value.module].append(value)
        for port, operand in value.source.inputs.items() if value.source else ():
            if port in _TELLING_PORTS:
                roles.setdefault(operand, port.lower())
            if operand.module != value.module and operand.is_literal:
                names[operand] = "constant"  # equal ones are merged, so it is no one module's
            elif operand.module != value.module:
                returned[operand.module].add(operand)
    parents = {module.rpartition(".")[0] for module in members}
    for module, own in members.items():
        is_leaf = bool(module) and module not in parents and not module.rpartition(".")[2].isdigit()
        for value in own:
            first = value.operands[0]
            is_own_weight = not first.source and first.depends_on == "weights" and str(first.name).startswith(module)
            if value.kind in _OF_A_WEIGHT and is_own_weight:
                names[value] = f"{first.name}.{_OF_A_WEIGHT[value.kind]}"
            elif is_leaf and returned[module] == {value}:
                names[value] = module
            else:
                names[value] = f"{module}.{roles.get(value) or _word(value)}".removeprefix(".")
    return names


def _word(value: Value) -> str:
    if value.unexpanded:
        return "expand"
    return _WORDS.get(str(value.kind)) or str(value.kind).lower().removesuffix("_fwd")
