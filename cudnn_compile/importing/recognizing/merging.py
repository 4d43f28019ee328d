"""Makes one value of all that are computed alike, so that rules can compare values by identity."""

import hashlib
from collections.abc import Hashable, Sequence

import numpy as np

from cudnn_compile.importing.sizes import written
from cudnn_compile.importing.values import Value, known, upstream


def merge_equal_values(results: Sequence[Value]) -> None:
    first: dict[Hashable, Value] = {}
    merged: dict[Value, Value] = {}
    for value in upstream(results):
        if value.source:
            value.source.inputs = {port: merged.get(each, each) for port, each in value.source.inputs.items()}
            if value.kind == "RESHAPE" == value.operands[0].kind:  # a rule has put one after another
                value.source.inputs = {"X": value.operands[0].operands[0]}
        # A node with several results stays whole: its twin may have other ports in use.
        if value.is_literal or (value.source and len(value.source.graph.nodes[0].outputs) == 1):
            merged[value] = first.setdefault((value.dtype, repr(written(value.dim)), _recipe(value)), value)


def _recipe(value: Value) -> Hashable:
    if value.source:
        return value.source.tag, value.port, repr(written(dict(value.attributes))), tuple(value.source.inputs.items())
    if value.varies:
        return repr(written(known(value).ravel().tolist()))
    return hashlib.sha256(np.ascontiguousarray(known(value)).reshape(-1).view(np.uint8).data).digest()
