"""A traced graph whose symbols stay expressions, so that its plans have `ranges`."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from cudnn_compile.dynamo.arranging import Arranged, arrange
from cudnn_compile.dynamo.forecast import Group, Values, rounded_up
from cudnn_compile.dynamo.symbols import Reader, Symbol
from cudnn_compile.dynamo.traced import Traced
from cudnn_compile.dynamo.translating import Translation
from cudnn_compile.importing.aten.sizes import Sizes
from cudnn_compile.importing.names import Names
from cudnn_compile.importing.parameters import Content, in_general, with_most
from cudnn_compile.importing.ranges import why_invalid
from cudnn_compile.importing.sizes import Dimensions, varies

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scope:
    """The calls that some plans serve. `groups` has the symbols of each parameter; the others are `fixed`."""

    fixed: Values
    groups: Mapping[str, Group]
    dimensions: Dimensions

    def __contains__(self, values: Values) -> bool:
        return (
            self.fixed.items() <= values.items()
            and all(group.holds(values) for group in self.groups.values())
            and self.dimensions.allow({name: values[group.first] for name, group in self.groups.items()})
        )


def with_ranges(
    static: Arranged, readers: Mapping[Symbol, Reader], groups: Sequence[Group]
) -> tuple[Arranged, Scope] | None:
    """The same graph, with as many of these ranges as it can have. None if it can have none."""
    fresh = Names().fresh
    named = {fresh(_name(static.traced, group.first, readers[group.first])): group for group in groups}
    return with_most(lambda chosen: _attempt(static, readers, {name: named[name] for name in chosen}), list(named))[0]


def _name(traced: Traced, symbol: Symbol, reader: Reader) -> str:
    """Such as `input_ids_size_1`."""
    placeholder = traced.module.graph.find_nodes(op="placeholder")[reader.position]
    name = "" if reader.part else traced.names.get(placeholder.name, "").replace(".", "_")
    return name if name.isidentifier() and "_size_" in name and len(name) < 64 else str(symbol)


def _attempt(
    static: Arranged, readers: Mapping[Symbol, Reader], groups: Mapping[str, Group]
) -> tuple[Arranged, Scope] | None:
    values = static.sizes.symbols

    def translate(sizes: Mapping[str, int]) -> Arranged:
        varying = {symbol: size for name, group in groups.items() for symbol, size in group.at(sizes[name]).items()}
        return arrange(static.traced, Sizes({**values, **varying}), like=static)

    refuse = partial(_log.info, "%s cannot vary in the %s graph: %s", ", ".join(groups), static.traced.name)
    found = in_general(translate, _content, {name: values[group.first] for name, group in groups.items()})
    if found is None or len(found[0].left) > len(static.left):
        refuse("its nodes change with the size")
        return None
    arranged, dimensions = found
    ranges = {name: dimensions.narrowed(name, group.least, group.most) for name, group in groups.items()}
    translations = {piece: _ranged(each, dimensions, ranges) for piece, each in arranged.translations.items()}
    for translation in translations.values():
        if reason := why_invalid(translation.document):
            refuse(reason)
            return None
    fixed = {symbol: value for symbol, value in values.items() if not varies(arranged.sizes.symbols[symbol])}
    parameters = {name: readers[group.first] for name, group in groups.items()}
    return replace(arranged, translations=translations, parameters=parameters), Scope(fixed, groups, dimensions)


def _content(arranged: Arranged) -> Content:
    translations = arranged.translations.values()
    text = repr([[node.name for node in arranged.left], [each.document for each in translations]])
    return text, [array for each in translations for array in each.constants.values()]


def _words(item: Any) -> set[str]:
    return set(re.findall(r"\w+", repr(item)))


def _ranged(translation: Translation, dimensions: Dimensions, ranges: Mapping[str, tuple[int, int]]) -> Translation:
    """With those of the parameters that its document has."""
    document, words = translation.document, _words(translation.document)
    used = [name for name in ranges if name in words]
    if not used:
        return translation
    # Rounded, so that a process that starts at another size finds the plan in the cache.
    typical = {name: min(rounded_up(value), ranges[name][1]) for name, value in dimensions.values.items()}
    typical = typical if dimensions.allow(typical) else dict(dimensions.values)
    heading = {
        "params": {name: typical[name] for name in used},
        "ranges": {name: list(ranges[name]) for name in used},
        "requires": [text for text in dimensions.requirements() if _words(text) & ranges.keys() <= set(used)],
    }
    return _with_readable(replace(translation, document={"name": document["name"], **heading, **document}), used)


def _with_readable(translation: Translation, parameters: Sequence[str]) -> Translation:
    """A graph's inputs must show each parameter. One that they do not gets an input of one byte, for a dead node."""
    document = translation.document
    axes = {size for name in translation.inputs.values() for size in document["tensors"][name]["dim"]}
    shown = {f"size of {name}": name for name in parameters if name not in axes}
    tensors = {name: {"dim": [size], "stride": [0], "data_type": "UINT8"} for name, size in shown.items()}
    nodes = [
        {"tag": "POINTWISE", "mode": "IDENTITY", "inputs": {"IN_0": name}, "outputs": {"OUT_0": f"unread {name}"}}
        for name in shown
    ]
    document = document | {"tensors": document["tensors"] | tensors, "nodes": [*document["nodes"], *nodes]}
    constants = {**translation.constants, **{name: np.zeros(1, np.uint8) for name in shown}}
    return replace(translation, document=document, constants=constants)
