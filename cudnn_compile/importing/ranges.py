"""Puts an imported graph's bounded dimensions under `ranges`, as far as one plan can serve all their values."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cudnn_compile import spec
from cudnn_compile.diagnostics import GraphError
from cudnn_compile.importing.builder import Imported
from cudnn_compile.importing.parameters import with_most

Bounds = Mapping[str, tuple[int, int]]


def why_invalid(document: Mapping[str, Any]) -> str | None:
    try:
        spec.load(document)
    except GraphError as error:
        return error.diagnostics[0].message
    return None


def with_ranges(imported: Imported, bounds: Bounds) -> Imported:
    """Each range is narrowed to what the graph requires."""
    dimensions, params = imported.dimensions, imported.document.get("params", {})
    ranges = {name: dimensions.narrowed(name, *bounds[name]) for name in params if dimensions and name in bounds}
    reasons: dict[str, str] = {}

    def attempt(names: list[str]) -> dict[str, Any] | None:
        document = {"params": params, "ranges": {name: list(ranges[name]) for name in names}} | imported.document
        if reason := why_invalid(document):
            reasons.update({name: reason for name in names if name not in reasons or name == names[-1]})
            return None
        return document

    document, kept = with_most(attempt, list(ranges))
    not_ranged = {name: reasons[name] for name in ranges if name not in kept}
    return replace(imported, document=document or imported.document, not_ranged=not_ranged)
