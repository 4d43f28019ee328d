"""FLOAT in place of 16-bit virtual tensors, which some of cuDNN's fused engines do not match."""

from collections.abc import Container
from dataclasses import replace

from cudnn_compile import ir
from cudnn_compile.dtypes import DType


def widened(region: ir.Graph, names: Container[str]) -> ir.Graph:
    """The region with those of `names` that are 16-bit and virtual as FLOAT, unless they must be rounded."""
    narrow = (t for t in region.having("virtual") if t.name in names and t.dtype.is_16bit)
    wide = {t.name: replace(t, dtype=DType.FLOAT) for t in narrow if not region.producers[t.name].rounds_result}
    return replace(region, tensors={**region.tensors, **wide})
