"""The 16-bit product on Hopper's tensor cores, for any operands that TMA can tile."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import isqrt

from cudnn_compile.backends.generated.codegen.program import Program
from cudnn_compile.backends.generated.codegen.source import Generated, KernelSource
from cudnn_compile.backends.generated.codegen.tile import ThreadTile
from cudnn_compile.backends.generated.codegen.values import Value
from cudnn_compile.backends.generated.gemm.contraction import Contraction, Position
from cudnn_compile.ir import Tensor
from cudnn_compile.ops.sensitivity import needs_short_chains
from cudnn_compile.plan.steps import KernelLaunch, TensorMap
from cudnn_compile.rounding import ceil_div, even_share, round_up

STEP = 64  # elements of K in a stage, and of a box's innermost axis: one line of the swizzle
_LINE_BYTES = 128
PAIRS = 6  # of the parts of split operands


@dataclass(frozen=True)
class Operand:
    """How TMA reads one side, whose `lines` each give a row or a column of the result.

    `boxes(lines, shuffled)` gives the tiling for boxes of so many lines, and the coordinates of the box that starts at
    `line`, as expressions that may also use `step`, `batch` and `box`. Unless `along_k`, a box has 64 lines.
    """

    tensor: Tensor
    lines: int
    along_k: bool
    boxes: Callable[[int, bool], tuple[TensorMap, str]]
    can_shuffle: bool = False
    in_patches: bool = False  # A's boxes have 64 lines even along K


@dataclass(frozen=True)
class TmaProduct:
    """`batches` products of `depth` steps. `position` places the row and column with these expressions."""

    a: Operand
    b: Operand
    depth: int
    batches: int
    position: Callable[[str, str], Position]
    twin: Tensor | None = None  # a second B, which lies as the first does
    split: bool = False  # the operands are FLOATs in parts, as gather.cu writes them; `depth` counts every pair's steps

    @property
    def sides(self) -> int:
        return 2 if self.twin else 1

    @property
    def columns(self) -> int:
        """Of sums."""
        return self.b.lines * self.sides


@dataclass(frozen=True)
class Tiling:
    """The settings of gemm_hopper.cu. `budget` is the share of a multiprocessor's shared memory that a block takes."""

    bn: int
    consumers: int = 2
    slabs: int = 1
    alternate: bool = False
    cluster: int = 1
    slices: int = 1
    budget: float = 1.0
    lead: int = 4

    @property
    def bm(self) -> int:
        return 64 * self.slabs * (1 if self.alternate else self.consumers)

    def tiles(self, product: TmaProduct) -> int:
        """How many tiles there are, counting those that a cluster takes together as one."""
        across = ceil_div(product.a.lines, self.bm * self.cluster) * ceil_div(product.columns, self.bn)
        return across * product.batches * self.slices

    def __str__(self) -> str:
        notes = ["alternating"] * self.alternate + ["paired"] * (self.cluster > 1) + ["light"] * (self.budget < 1)
        return ", ".join([f"{self.bm}x{self.bn}", *notes])


def suits_tensor_cores(work: Contraction, a: Tensor, b: Tensor) -> bool:
    return work.device.capability == 90 and work.is_16bit_product(a, b) and min(a.alignment, b.alignment) >= 16


def _chain(work: Contraction, product: TmaProduct) -> int:
    """The most steps that the tensor cores may add up. Their error then stays under that of a sum in FLOAT."""
    if product.split:
        return 2
    return max(8, 2 * isqrt(product.depth)) if needs_short_chains(work.node, work.region) else product.depth


def tilings(work: Contraction, product: TmaProduct) -> list[Tiling]:
    """The most promising settings, by a model of waves of tiles."""
    m, n, depth, blocks = product.a.lines, product.columns, product.depth, work.device.multiprocessors
    granule = (8 if product.b.along_k else STEP) * product.sides

    def filled(tiling: Tiling) -> Tiling:
        """Splits K where the tiles alone would leave most of the GPU idle."""
        slices = work.affordable(max(1, min(blocks // tiling.cluster // tiling.tiles(product), depth // 8)))
        return replace(tiling, slices=even_share(depth, slices))

    if m <= 64:
        # Bound by reading B: spread its rows evenly over the GPU, in as few waves as fit.
        per_block = ceil_div(n, max(1, blocks // product.batches))
        even = max(16, round_up(even_share(per_block, 192), granule))
        spread = Tiling(even, consumers=1, lead=ceil_div(512, even))
        wide = replace(spread, bn=min(round_up(n, granule), max(128, even)), lead=4)
        return [filled(each) for each in (replace(spread, budget=0.48), spread, replace(wide, budget=0.48))]

    def cost(tiling: Tiling) -> float:
        """In units of one multiply-add of each of a step's terms."""
        waves = ceil_div(tiling.tiles(product), blocks // tiling.cluster)
        step = max(tiling.bm * tiling.bn, 72 * (tiling.bm + tiling.bn / tiling.cluster)) + 16 * (tiling.bm + tiling.bn)
        ending = (1 if tiling.alternate else 3) * tiling.bm * tiling.bn
        return waves * (depth / tiling.slices * step + ending) + (tiling.slices > 1) * 2e5

    def best_form(shape: Tiling) -> Tiling:
        pairs = m > shape.bm and shape.bn % (2 * granule // product.sides) == 0
        return min((filled(replace(shape, cluster=cluster)) for cluster in (2, 1)[not pairs :]), key=cost)

    shapes = [Tiling(bn) for bn in range(256, 32, -32)] + [Tiling(bn, consumers=1) for bn in (128, 64, 32)]
    shapes += [Tiling(bn, slabs=2, alternate=True) for bn in (160, 128, 64)] + [Tiling(bn, slabs=2) for bn in (128, 64)]
    forms = [best_form(shape) for shape in shapes if shape.bn % max(granule, 32 * product.sides) == 0]
    # Totals take as many registers again as the sums.
    unchained = 0 if product.split else _chain(work, product)
    fitting = (each for each in forms if each.bn * each.slabs <= 160 or depth <= each.slices * unchained)
    return sorted(fitting, key=cost)[:5]


def _epilogue(
    source: KernelSource,
    program: Program,
    results: list[Value],
    outer: Position,
    product: TmaProduct,
    tiling: Tiling,
    shuffled: bool,
) -> tuple[str, str]:
    """The code that asks L2 for the epilogue's operands, and the code that finishes a thread's sums.

    A thread holds rows `first_m` and `first_m + 8` of each slab, and in each a `run` of columns out of every 4 * `run`.
    The tensor cores give runs of 2. For narrow types, whose stores would then be too short, they are made runs of 8:
    by the order in which B was copied if it is `shuffled`, or else by an exchange among four threads.
    """
    m, n, wide = product.a.lines, product.b.lines, tiling.bn // product.sides
    narrow = any(tensor.dtype.size < 4 for tensor in program.tensors if tensor.size == program.main.size)
    exchanged = not shuffled and narrow and wide % 32 == 0 and n % 8 == 0 and m > 64
    run = 8 if shuffled or exchanged else 2
    width = run if n % run == 0 else 1
    pieces = run // width  # vectors in a run
    vectors = wide // (4 * run) * pieces
    batch = next(size for size in range(32 // width, 0, -1) if vectors % size == 0)

    def tile(count: int) -> ThreadTile:
        group, piece = f"(chunk + u / 2) / {pieces}", f"(chunk + u / 2) % {pieces}"
        row, column = (
            "first_m + slab * 64 + u % 2 * 8",
            f"tile.first_n + {group} * {4 * run} + lane % 4 * {run} + {piece}",
        )
        real_row = "true" if m % (tiling.bm * tiling.cluster) == 0 else f"({row} < M)"
        real_column = "true" if n % wide == 0 else f"({column} < N)"
        pair = f"e / 2 * (WIDE / 32) + {group}" if shuffled else f"4 * ({group}) + e / 2" if exchanged else group
        index = f"4 * ({pair}) + {piece} + e % 2"
        position = product.position(f"({real_row} ? {row} : 0)", f"({real_column} ? {column} : 0)")
        known = {
            value: f"results[slab][{side * wide // 2} + {index} + u % 2 * 2]" for side, value in enumerate(results)
        }
        return ThreadTile(
            source, program.domain, outer + position, 2 * count, width, f"{real_row} && {real_column}", known
        )

    asked = tile(vectors).prefetch(store.value for store in program.stores) if run == 8 else ""
    finish = tile(batch).run(program.stores)
    if exchanged:
        first = "results[slab] + side * WIDE / 2 + 16 * chunk"
        finish = f"FOR(side, SIDES) FOR(i, {batch}) exchange_runs({first} + 16 * i);\n{finish}"
    return (
        asked and f"constexpr int chunk = 0;\nif (lane % 2 == 0) FOR(slab, SLABS) {{\n{asked}\n}}",
        f"FOR(slab, SLABS) UNROLL for (int chunk = 0; chunk < {vectors}; chunk += {batch}) {{\n{finish}\n}}",
    )


def hopper_gemm(work: Contraction, product: TmaProduct, tiling: Tiling) -> Generated:
    a, b = product.a, product.b
    shuffled = b.can_shuffle and tiling.bn % (32 * product.sides) == 0 and a.lines > 64
    one_box = a.along_k and not a.in_patches
    a_rows = min(tiling.bm, round_up(a.lines, 8)) if one_box else tiling.bm
    a_boxes = 1 if one_box else tiling.bm // STEP
    b_boxes = 4 * product.sides if shuffled else max(tiling.cluster, product.sides) if b.along_k else tiling.bn // STEP
    stage = (a_rows + tiling.bn) * _LINE_BYTES
    spare = 1024 + (tiling.bm - a_rows) * _LINE_BYTES
    stages = max(2, min((int(work.device.shared_memory * tiling.budget) - 1024 - spare) // stage, 32))
    sums = tiling.bn // 2

    def kernel(program: Program, result: Value, outer: Position) -> KernelLaunch:
        source = KernelSource()
        a_map, a_corner = a.boxes(a_rows // a_boxes, False)
        b_map, b_corner = b.boxes(tiling.bn // b_boxes, shuffled)
        source.add_map(a.tensor, a_map)
        source.add_map(b.tensor, b_map)
        if product.twin:
            source.add_map(product.twin, b_map)
        results = [result, work.twin_result][: product.sides]
        prefetch, epilogue = _epilogue(source, program, results, outer, product, tiling, shuffled)
        return source.launch(
            "gemm/hopper",
            program,
            grid=min(tiling.tiles(product), work.device.multiprocessors // tiling.cluster) * tiling.cluster,
            block=128 * (tiling.consumers + 1),
            shared_bytes=stages * stage + spare,
            in_place=work.in_place(program),
            **vars(tiling),
            cluster_attribute=f"__cluster_dims__({tiling.cluster}, 1, 1)" if tiling.cluster > 1 else "",
            stages=stages,
            chain=_chain(work, product),
            split=product.split,
            sides=product.sides,
            band=max(1, 2048 // (tiling.bm * tiling.cluster)),
            m=a.lines,
            n=b.lines,
            depth=product.depth,
            batches=product.batches,
            type=a.tensor.dtype.cuda,
            a_along_k=a.along_k,
            b_along_k=b.along_k,
            shuffled=shuffled,
            a_rows=a_rows,
            a_boxes=a_boxes,
            b_boxes=b_boxes,
            a_corner=a_corner,
            b_corner=b_corner,
            sum_slots=", ".join(f"%{i}" for i in range(sums)),
            sum_constraints=", ".join(f'"+f"(sums[{i}])' for i in range(sums)),
            operands=f"%{sums}, %{sums + 1}",
            keep=f"%{sums + 2}",
            flips=f"{int(not a.along_k)}, {int(not b.along_k)}",
            prefetch=prefetch,
            epilogue=epilogue,
        )

    axes = tuple(axis for group, _ in product.position("m", "n") for axis in group)
    return work.tiled(f"hopper {tiling}", tiling.slices, axes, kernel)


def hopper_gemms(work: Contraction, product: TmaProduct) -> Iterator[Generated]:
    return (hopper_gemm(work, product, tiling) for tiling in tilings(work, product))
