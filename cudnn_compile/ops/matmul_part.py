"""Some columns of a MATMUL, in the shape that views give them."""

from dataclasses import dataclass

from cudnn_compile.ir import Shape
from cudnn_compile.ops.matmul import Matmul


@dataclass(frozen=True)
class MatmulPart(Matmul):
    """Only `passes/product_parts.py` makes this node, and only generated kernels see it.

    Counted in row-major order, C's axes `rows` number all the rows of A. B is [K, ...], with one axis for each of C's
    `columns`. Both count from the end. The parts of one `branch` are the sides of one epilogue.
    """

    rows: Shape = ()
    columns: Shape = ()
    branch: int = 0
