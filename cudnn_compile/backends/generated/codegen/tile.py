"""The CUDA code that loads, computes and stores one thread's share of a program. Every fused kernel is made of it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from cudnn_compile.backends.generated.codegen.index import (
    ALWAYS,
    ZERO,
    Condition,
    Index,
    merged_axes,
    offset_of,
    unrolled,
)
from cudnn_compile.backends.generated.codegen.lookups import Site, look_up
from cudnn_compile.backends.generated.codegen.source import Access, KernelSource
from cudnn_compile.backends.generated.codegen.values import (
    Apply,
    Axes,
    Coordinate,
    Load,
    Lookup,
    Random,
    Store,
    Value,
    in_order,
)
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Shape, Tensor, packed_strides
from cudnn_compile.sizes import gcd

Names = Mapping[Value, str]
Position = list[tuple[Axes, Index]]  # the domain's axes in groups, each with the row-major index within the group


def vector_number(count: int) -> Index:
    """Which of a thread's `count` vectors is meant, for the position of a `ThreadTile`."""
    return unrolled("u", count)


def _random_strides(dim: Shape, domain: Shape) -> Shape:
    own = tuple(stride if size > 1 else 0 for size, stride in zip(dim, packed_strides(dim), strict=True))
    return ((0,) * len(domain) + own)[len(own) :]


def vector_stride(strides: Shape, domain: Shape, axes: Axes, width: int) -> int | None:
    """The step between the `width` elements of a vector that runs along `axes`, where it is always 0 or 1.

    A step of 1 also promises that each vector starts at a multiple of `width`.
    """
    *outer, (size, stride) = merged_axes([domain[a] for a in axes], [strides[a] for a in axes]) or [(1, 0)]
    if width == 1:
        return 1
    if (outer and size % width) or stride > 1:
        return None
    others = [s for _, s in outer] + [strides[a] for a in range(-len(domain), 0) if a not in axes]
    return stride if stride == 0 or gcd(*others) % width == 0 else None


def is_vector(tensor: Tensor, domain: Shape, axes: Axes, width: int) -> bool:
    """Whether one instruction can move `width` of the tensor's elements along `axes`."""
    if tensor.dtype is DType.INT4 and width != 8:
        return False
    aligned = tensor.alignment >= min(16, width * tensor.dtype.size)
    return aligned and vector_stride(tensor.strides_over(domain), domain, axes, width) == 1


@dataclass
class ThreadTile:
    """`count` vectors of `width` elements, indexed in the code by `u` and `e`.

    Vectors start at `position`, and run along its last group of axes. A vector is wholly `live` or wholly not. One that
    is not must still have a position inside the domain: it is loaded like any other, and never stored or summed.
    """

    source: KernelSource
    domain: Shape
    position: Position
    count: int = 1
    width: int = 1
    live: Condition = ALWAYS
    known: dict[Value, str] = field(default_factory=dict)  # the expression of each value that is at hand
    _vectors: dict[Load, str] = field(default_factory=dict, init=False)  # the array of each load that took vectors

    @property
    def arguments(self) -> dict[str, Any]:
        """Those that make a subclass's tile in the same place."""
        return {each.name: getattr(self, each.name) for each in fields(self) if each.init}

    @property
    def _element(self) -> Index:
        return unrolled("e", self.width)

    def _offset(self, strides: Shape, element: Index = ZERO) -> Index:
        *outer, (last_axes, start) = self.position
        terms = (
            offset_of(index, [self.domain[a] for a in axes], [strides[a] for a in axes])
            for axes, index in (*outer, (last_axes, start + element))
        )
        return sum(terms, ZERO)

    def _address(self, tensor: Tensor, element: Index = ZERO, *, written: bool = False) -> str:
        offset = self._offset(tensor.strides_over(self.domain), element)
        return self.source.address(Access(tensor, offset.assuming(self.live) if written else offset), written=written)

    def _stored(self, tensor: Tensor, element: Index = ZERO) -> str:
        return self.source.stored(Access(tensor, self._offset(tensor.strides_over(self.domain), element)))

    def _coordinate(self, axis: int) -> Index:
        return self._offset(tuple(int(each == axis) for each in range(-len(self.domain), 0)), self._element)

    @property
    def _site(self) -> Site:
        return Site(self.source, self.count, self.width, coordinate=self._coordinate)

    def _step(self, strides: Shape) -> int | None:
        return vector_stride(strides, self.domain, self.position[-1][0], self.width)

    def _is_vector(self, tensor: Tensor) -> bool:
        return is_vector(tensor, self.domain, self.position[-1][0], self.width)

    def fetch(self, values: Iterable[Value]) -> str:
        """Loads and draws all that `values` need. The loads come first, so that they are in flight together."""
        needed = in_order(values, self.known)
        loads = [self._load(value) for value in needed if isinstance(value, Load)]
        loads += (self._look_up(value) for value in needed if isinstance(value, Lookup))
        return "\n".join(loads + [self._draw(value) for value in needed if isinstance(value, Random)])

    def transposed(self, value: Load) -> str:
        """A load that was fetched in vectors, for a tile whose vector `u` holds element `u` of each of these."""
        return f"{self._vectors[value]}[e][u]"

    def prefetch(self, values: Iterable[Value]) -> str:
        """Asks L2 for the tensors that `values` load and that span the domain."""
        tensors = [value.tensor for value in in_order(values, self.known) if isinstance(value, Load)]
        whole = [t for t in tensors if t.size > 1 and all(t.strides_over(self.domain)[a] for a in self._moving())]
        return "\n".join(f"FOR(u, {self.count}) prefetch({self._address(tensor)});" for tensor in whole)

    def _moving(self) -> list[int]:
        return [axis for axes, _ in self.position for axis in axes if self.domain[axis] > 1]

    def _load(self, value: Load) -> str:
        if value in self.known:
            return ""
        tensor, name = value.tensor, self.source.variable()
        if tensor.size == 1:
            self.known[value] = name
            given = f"narrow<{tensor.dtype.cuda}>" if tensor.role == "scalar" else "*"
            return f"const auto {name} = widen({given}({self.source.parameter(tensor)}));"
        kind, each = tensor.dtype.cuda, f"FOR(u, {self.count})"
        if self._is_vector(tensor):
            self._vectors[value], self.known[value] = name, f"{name}[u][e]"
            declaration = f"Pack<{kind}, {self.width}> {name}[{self.count}];"
            return f"{declaration} {each} {name}[u] = load<{self.width}>({self._address(tensor)});"
        if self._step(tensor.strides_over(self.domain)) == 0:
            self.known[value] = f"widen({name}[u])"
            return f"{kind} {name}[{self.count}]; {each} {name}[u] = {self._stored(tensor)};"
        self.known[value] = f"widen({name}[u][e])"
        gather = f"{each} FOR(e, {self.width}) {name}[u][e] = {self._stored(tensor, self._element)};"
        return f"{kind} {name}[{self.count}][{self.width}]; {gather}"

    def _look_up(self, value: Lookup) -> str:
        code, self.known[value] = look_up(value, self._site)
        return code

    def _draw(self, value: Random) -> str:
        keys = [value.seed, value.offset]
        loads = self.fetch(keys)
        name, strides = self.source.variable(), _random_strides(value.dim, self.domain)

        def call(names: Names, width: int, to: str, element: Index) -> str:
            index = self._offset(strides, element)
            return f"{value.function}<{width}>({to}, {names[value.seed]}, {names[value.offset]}, {index}{value.extra});"

        if self._step(strides) == 1:
            draw = self.each(keys, lambda names: f"if (e == 0) {call(names, self.width, f'{name}[u]', ZERO)}")
        else:
            draw = self.each(keys, lambda names: call(names, 1, f"&{name}[u][e]", self._element))
        self.known[value] = f"{name}[u][e]"
        return f"{loads}\n{value.ctype} {name}[{self.count}][{self.width}];\n{draw}"

    def each(self, values: Iterable[Value], use: Callable[[Names], str], before: str = "", after: str = "") -> str:
        """Computes fetched `values` for each element, and runs `use` on them. `before` and `after` frame a vector."""
        names, lines = dict(self.known), []
        for value in in_order(values, self.known):
            if isinstance(value, Coordinate):
                expression = str(self._coordinate(value.axis))
            else:
                assert isinstance(value, Apply)
                expression = value.expression.format(*(names[argument] for argument in value.arguments))
            names[value] = self.source.variable()
            lines.append(f"const {value.ctype} {names[value]} = {expression};")
        body = "\n".join([*lines, use(names)])
        return f"FOR(u, {self.count}) {{\n{before}\nFOR(e, {self.width}) {{\n{body}\n}}\n{after}\n}}"

    def store(self, stores: Sequence[Store]) -> str:
        """Computes and writes fetched `stores`."""
        return "".join(self._placing_and_storing(stores))

    def run_in_halves(self, stores: Sequence[Store]) -> tuple[str, str]:
        """All the loads, which may come long before the sums are known; and the rest."""
        fetching = self.fetch(store.value for store in stores)
        placing, storing = self._placing_and_storing(stores)
        return fetching + placing, storing

    def _placing_and_storing(self, stores: Sequence[Store]) -> tuple[str, str]:
        results = [(self.source.variable(), store) for store in stores]
        indices, writes = "", []
        for name, store in results:
            tensor = store.tensor
            if store.placement:
                loads, write = self._site.place(store.placement, name)
                indices += f"{loads}\n"
                writes.append(write)
            elif self._is_vector(tensor):
                writes.append(f"store({self._address(tensor, written=True)}, {name});")
            else:
                target = self._address(tensor, self._element, written=True)
                writes.append(f"FOR(e, {self.width}) *({target}) = narrow<{tensor.dtype.cuda}>({name}[e]);")
        return indices, self.each(
            [store.value for store in stores],
            lambda names: " ".join(f"{name}[e] = {names[store.value]};" for name, store in results),
            before=" ".join(f"{store.value.ctype} {name}[{self.width}];" for name, store in results),
            after=f"if ({self.live}) {{ {' '.join(writes)} }}",
        )

    def run(self, stores: Sequence[Store]) -> str:
        return f"{self.fetch(store.value for store in stores)}\n{self.store(stores)}"
