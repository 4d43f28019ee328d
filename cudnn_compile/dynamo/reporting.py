"""The record of what the backend built, and of what it left to PyTorch."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from cudnn_compile.diagnostics import UnsupportedError
from cudnn_compile.runtime.plan import Plan

_log = logging.getLogger(__name__)
_reports: list["Report"] = []


@dataclass(frozen=True)
class Report:
    """One traced graph at one set of sizes. `name` is inference, forward or backward.

    It runs as `plans`, which were compiled from `graphs`, and as the operators that `left_to_pytorch` describes.
    """

    name: str
    graphs: tuple[Mapping[str, Any], ...]
    plans: tuple[Plan, ...]
    left_to_pytorch: tuple[str, ...]
    seconds: float


def reports() -> list[Report]:
    """What the backend has built since `torch.compiler.reset()`, oldest first."""
    return list(_reports)


def record(report: Report) -> None:
    _reports.append(report)
    _log.info("the %s graph took %.1f s, for %d plans", report.name, report.seconds, len(report.plans))
    if report.left_to_pytorch:
        _log.warning("cudnn_compile leaves this to PyTorch, in %s", _listing(report.name, report.left_to_pytorch))


def forget() -> None:
    _reports.clear()


def refusal(name: str, lines: tuple[str, ...], because: str) -> UnsupportedError:
    return UnsupportedError(f"{because}, but cudnn_compile cannot run this, in {_listing(name, lines)}")


def _listing(name: str, lines: tuple[str, ...]) -> str:
    return "\n  ".join([f"the {name} graph:", *lines])


def describe(reasons: Mapping[Node, str]) -> tuple[str, ...]:
    """A line for each reason, with the operators that it holds for and the place of the first."""
    nodes = defaultdict(list)
    for node, reason in reasons.items():
        nodes[reason].append(node)
    return tuple(f"{_operators(each)}: {reason} ({', '.join(_whereabouts(each))})" for reason, each in nodes.items())


def _operators(nodes: list[Node]) -> str:
    names = (str(node.target) if hasattr(node.target, "namespace") else node.target.__name__ for node in nodes)
    return ", ".join(dict.fromkeys(names))


def _whereabouts(nodes: list[Node]) -> Iterator[str]:
    if len(nodes) > 1:
        yield f"{len(nodes)} nodes"
    frames = [line.strip() for line in (nodes[0].stack_trace or "").splitlines() if line.lstrip().startswith("File ")]
    users = [frame for frame in frames if not frame.startswith(f'File "{torch.__path__[0]}')] or frames
    yield users[-1].removeprefix("File ") if users else f"node {nodes[0].name}"
