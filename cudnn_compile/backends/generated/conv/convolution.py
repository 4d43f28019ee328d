"""CONV_FPROP, CONV_DGRAD and CONV_WGRAD."""

from collections.abc import Iterator
from math import prod

from cudnn_compile.backends.generated.codegen.source import Generated, KernelSource, coordinate_of, offset_of
from cudnn_compile.backends.generated.conv.filtering import Filtering
from cudnn_compile.backends.generated.conv.narrow import narrow_filterings
from cudnn_compile.backends.generated.conv.tma_filtering import tma_filtering
from cudnn_compile.backends.generated.conv.tma_wgrad import tma_wgrad
from cudnn_compile.backends.generated.conv.wgrad_direct import direct_wgrads
from cudnn_compile.backends.generated.gemm.contraction import Contraction, fast_contractions, plain_contraction
from cudnn_compile.backends.generated.gemm.gathered import gathered_gemms
from cudnn_compile.backends.generated.gemm.hopper import hopper_gemms
from cudnn_compile.backends.generated.gemm.simt import Product, fast_gemms, plain_gemm
from cudnn_compile.ops.convolution import ConvDgrad, ConvFprop, ConvWgrad


def _product(op: ConvWgrad, work: Contraction) -> Product:
    """For each group, DY's filters times X's patches, summed over images and pixels."""
    x, dy, dw = work["X"], work["DY"], work.result
    rank, channels = len(x.dim), dw.dim[1]
    groups = x.dim[1] // channels
    filters = dw.dim[0] // groups
    x_strides, dy_strides = x.strides_over(x.dim), dy.strides_over(dy.dim)
    spatial = list(range(2, rank))
    pixels = [0, *spatial]
    taps = [*spatial, 1] if x_strides[1] == 1 else [1, *spatial]

    def dy_at(source: KernelSource) -> str:
        pixel = offset_of("k", [dy.dim[a] for a in pixels], [dy_strides[a] for a in pixels])
        return f"return widen({source.parameter(dy)}[{pixel} + (batch * {filters} + m) * {dy_strides[1]}]);"

    def x_at(source: KernelSource) -> str:
        lines = []
        offset = f"{coordinate_of('k', dy.dim, pixels, 0)} * {x_strides[0]}"
        offset += f" + (batch * {channels} + {coordinate_of('n', dw.dim, taps, 1)}) * {x_strides[1]}"
        for axis, stride, dilation, padding in zip(spatial, op.stride, op.dilation, op.pre_padding, strict=True):
            tap = coordinate_of("n", dw.dim, taps, axis)
            if op.math_mode == "CONVOLUTION":
                tap = f"({dw.dim[axis] - 1} - {tap})"
            # Unsigned, so that a place in the padding before X wraps to beyond its end.
            place = f"(Index){coordinate_of('k', dy.dim, pixels, axis)} * {stride} + {tap} * {dilation} - {padding}"
            lines.append(f"const Index at{axis} = {place};")
            offset += f" + at{axis} * {x_strides[axis]}"
        inside = " && ".join(f"at{axis} < {x.dim[axis]}" for axis in spatial)
        return " ".join([*lines, f"return {inside} ? widen({source.parameter(x)}[{offset}]) : 0;"])

    return Product(
        groups,
        filters,
        prod(dw.dim[1:]),
        prod(dy.dim[axis] for axis in pixels),
        dy_at,
        x_at,
        (dy_strides[1] != 1 or filters < 4, x_strides[1] != 1),
        lambda m, n: [((-rank,), f"batch * {filters} + {m}"), (tuple(axis - rank for axis in taps), n)],
        op.longest_padded(x.dim),
    )


@plain_contraction.register
def _plain(op: ConvWgrad, work: Contraction) -> Generated:
    return plain_gemm(work, _product(op, work))


@fast_contractions.register
def _fast(op: ConvWgrad, work: Contraction) -> Iterator[Generated]:
    direct = list(direct_wgrads(op, work))
    if boxed := tma_wgrad(op, work):
        direct += hopper_gemms(work, boxed)
    product = _product(op, work)
    gathered = () if boxed else gathered_gemms(work, product)
    return iter([*direct, *gathered, *(() if direct else fast_gemms(work, product))])


@plain_contraction.register
def _plain_filtering(op: ConvFprop | ConvDgrad, work: Contraction) -> Generated:
    return plain_gemm(work, Filtering(op, work).product())


@fast_contractions.register
def _fast_filtering(op: ConvFprop | ConvDgrad, work: Contraction) -> Iterator[Generated]:
    filtering = Filtering(op, work)
    narrow, product = list(narrow_filterings(filtering)), filtering.product()
    if boxed := tma_filtering(filtering):
        hopper = list(hopper_gemms(work, boxed))
        return iter([*narrow, *hopper] if filtering.is_narrow else [*hopper, *narrow])
    if filtering.is_narrow and filtering.groups > 1:
        return iter([*narrow, *map(filtering.direct, (8, 4))])
    return iter([*narrow, *gathered_gemms(work, product), *fast_gemms(work, product)])
