"""The key of a plan: all that decides it, and nothing that a graph's author is free to write differently.

Stored caches depend on these digests. A later release must compute the same ones for the same graph, so whatever is
added to a key is left out of it while it has its default.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from math import prod
from typing import Any, NamedTuple, Self

from cudnn_compile.cuda import cudnn
from cudnn_compile.devices import Device
from cudnn_compile.ir import Graph, Role, Tensor
from cudnn_compile.sizes import varies
from cudnn_compile.tune.settings import Settings

BOUND: tuple[Role, ...] = ("input", "scalar", "output")  # the roles of the tensors that a caller names
NO_CUDNN = "none"  # in place of cuDNN's version, on a machine that lacks it


def digest(text: str) -> str:
    """The texts are made of numbers, tuples and `ascii` forms, which are the same in every version of Python."""
    return hashlib.sha256(text.encode()).hexdigest()[:40]


class Machine(NamedTuple):
    gpu: str
    cudnn_version: str

    @classmethod
    def of(cls, device: Device) -> Self:
        """`device`, with the cuDNN of this process, if it has one."""
        return cls(device.model, cudnn.installed_version() or NO_CUDNN)

    def __str__(self) -> str:
        if self.cudnn_version == NO_CUDNN:
            return f"{self.gpu} without cuDNN"
        return f"{self.gpu} with cuDNN {self.cudnn_version}"


@cache
def _defaults(kind: Any) -> list[tuple[str, object]]:
    return sorted((field.name, field.default) for field in fields(kind))


def changed_fields(instance: Any) -> dict[str, Any]:
    """The fields that differ from their defaults, by name. They are compared as text, to tell -0.0 from 0.0."""
    return {
        name: value
        for name, default in _defaults(instance.__class__)
        if (value := getattr(instance, name)) is not default and repr(value) != repr(default)
    }


def _tensor_text(t: Tensor) -> str:
    stride = [step for size, step in zip(t.dim, t.stride, strict=True) if size > 1]
    if t.role in BOUND:
        role = "weight" if t.weight else t.role
        return f"{role} {t.dtype.name} {t.dim} {stride} {t.name!a} {t.alignment} {t.uid} {t.alias!a}"
    return f"{t.role} {t.dtype.name} {t.dim} {stride} {t.value}"


def _digests(graph: Graph) -> tuple[list[str], list[str]]:
    """A digest of what each node computes from what, and a text for each tensor that the caller gives, read or not."""
    texts = {name: _tensor_text(tensor) for name, tensor in graph.tensors.items()}
    given = [texts[tensor.name] for tensor in graph.having("input", "scalar")]
    nodes = []
    for node in graph.nodes:
        ports = sorted([f"{port}={texts[name]}" for port, name in (*node.inputs.items(), *node.outputs.items())])
        nodes.append(digest(f"{node.op.tag} {changed_fields(node.op)!a} {node.compute.name} {';'.join(ports)}"))
        for port, name in node.outputs.items():
            texts[name] = f"{nodes[-1]}.{port}"
    return nodes, given


def node_digests(graph: Graph) -> list[str]:
    """Nodes that compute the same from the same have one digest, whatever they and their virtual tensors are called."""
    return _digests(graph)[0]


def _order_counts(graph: Graph) -> bool:
    """A SCATTER in place costs a copy of its input if a later node reads that, and none if an earlier one does."""
    return any(node.op.tag == "SCATTER" for node in graph.nodes) and any(t.alias for t in graph.having("output"))


def _range_texts(graph: Graph) -> list[str]:
    if graph.band is None:
        return []
    bounds = (f"range {name} {low} {high}" for name, low, high, _ in graph.band.ranges)
    return sorted({*bounds, *(f"requires {each}" for each in graph.band.requires)})


@dataclass(frozen=True)
class Fingerprint:
    """All that a graph gives to the key and the place of its plan."""

    family: str  # a digest of the nodes' tags alone, which all points of a sweep share; it names the plan's folder
    size: int  # the elements in the inputs and outputs, but for axes that vary; a family's plans are ordered by it
    text: str  # its nodes, the tensors that the caller gives, and its ranges
    options: Mapping[str, Any]  # those that differ from their defaults
    tuned_for: Mapping[str, int]  # the values under `params` of the parameters that have ranges

    @classmethod
    def of(cls, graph: Graph) -> Self:
        nodes, given = _digests(graph)
        return cls(
            family=digest(" ".join(sorted(node.op.tag for node in graph.nodes)))[:8],
            size=sum(prod(size for size in tensor.dim if not varies(size)) for tensor in graph.having(*BOUND)),
            text="\n".join([*(nodes if _order_counts(graph) else sorted(nodes)), *sorted(given), *_range_texts(graph)]),
            options=changed_fields(graph.options),
            tuned_for=graph.band.typical if graph.band else {},
        )


@dataclass(frozen=True)
class Query:
    """What finds a plan in a cache: a graph, or only its fingerprint, with settings and a machine."""

    graph: Graph | Fingerprint
    settings: Settings
    machine: Machine

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return self.graph if isinstance(self.graph, Fingerprint) else Fingerprint.of(self.graph)

    @cached_property
    def key(self) -> str:
        options = {**self.fingerprint.options, **changed_fields(self.settings)}
        options.pop("effort", None)  # it says how good a plan is, not what it is for
        if tuned_for := self.fingerprint.tuned_for:
            options["tuned_for"] = sorted(tuned_for.items())
        return digest(f"{self.fingerprint.text}\n{(options, *self.machine)!a}")

    @property
    def family(self) -> str:
        return self.fingerprint.family

    @property
    def size(self) -> int:
        return self.fingerprint.size

    def tuned_for(self, params: Mapping[str, int]) -> "Query":
        """For the plan that has the same ranges, and these values in them under `params`."""
        own = self.fingerprint
        values = {name: params.get(name, value) for name, value in own.tuned_for.items()}
        return Query(replace(own, tuned_for=values), self.settings, self.machine)

    def with_cudnn(self, version: str) -> Self:
        return replace(self, machine=self.machine._replace(cudnn_version=version))


@dataclass(frozen=True)
class Request(Query):
    """A query with its graph, from which the plan can be built."""

    graph: Graph

    def __str__(self) -> str:
        return title(self.graph.name, self.graph.params)


def title(name: str, params: Mapping[str, int]) -> str:
    values = ", ".join(f"{key}={value}" for key, value in params.items())
    return f"{name} ({values})" if params else name
