"""Sums of products over labelled axes."""

import math
from collections.abc import Sequence

from cudnn_compile.importing import layers, reductions, views
from cudnn_compile.importing.values import Refused, Value

Labels = Sequence[str]  # an operand's, one for each axis


def contract(operands: Sequence[Value], labelled: Sequence[Labels], wanted: Labels) -> Value:
    """Contracts the operands from left to right, each pair in one batched product."""
    (x, labels), *others = (_diagonal(*pair) for pair in zip(operands, labelled, strict=True))
    for position, (other, other_labels) in enumerate(others):
        needed = {*wanted, *(label for _, later in others[position + 1 :] for label in later)}
        x, labels = _summed(x, labels, needed | set(other_labels))
        x, labels = _contracted(x, labels, *_summed(other, other_labels, needed | set(labels)), needed)
    x, labels = _summed(x, labels, set(wanted))
    return views.transpose(x, [labels.index(label) for label in wanted])


def _diagonal(x: Value, labels: Labels) -> tuple[Value, Labels]:
    """The operand with each label once."""
    if len(labels) != x.rank:
        raise Refused(f"the equation names {len(labels)} axes of an operand that has {x.rank}")
    for label in labels:
        if labels.count(label) > 1:
            pair = [axis for axis, other in enumerate(labels) if other == label][:2]
            rest = [axis for axis in range(x.rank) if axis not in pair]
            flat = views.reshape(views.transpose(x, rest + pair), [*(x.dim[axis] for axis in rest), -1])
            diagonal = views.slice_axis(flat, -1, step=x.dim[pair[0]] + 1)
            return _diagonal(diagonal, [*(labels[axis] for axis in rest), label])
    return x, labels


def _summed(x: Value, labels: Labels, kept: set[str]) -> tuple[Value, Labels]:
    axes = [axis for axis, label in enumerate(labels) if label not in kept]
    return reductions.reduce("ADD", x, axes), [label for label in labels if label in kept]


def _contracted(a: Value, of_a: Labels, b: Value, of_b: Labels, needed: set[str]) -> tuple[Value, Labels]:
    sizes = dict(zip(of_a, a.dim, strict=True))
    sizes |= {label: max(size, sizes.get(label, 0)) for label, size in zip(of_b, b.dim, strict=True)}
    batch = [label for label in of_a if label in of_b and label in needed]
    inner = [label for label in of_a if label in of_b and label not in needed]
    rows = [label for label in of_a if label not in of_b]
    columns = [label for label in of_b if label not in of_a]

    def matrices(x: Value, labels: Labels, first: Labels, second: Labels) -> Value:
        x = views.transpose(x, [labels.index(label) for label in (*batch, *first, *second)])
        x = views.expand(x, [sizes[label] for label in (*first, *second)])
        merged = [math.prod(sizes[label] for label in group) for group in (first, second)]
        return views.reshape(x, [*x.dim[: len(batch)], *merged])

    product = layers.matmul(matrices(a, of_a, rows, inner), matrices(b, of_b, inner, columns))
    labels = [*batch, *rows, *columns]
    return views.reshape(product, [sizes[label] for label in labels]), labels
