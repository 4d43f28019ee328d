"""GROUP_NORM and its gradients."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated

from cudnn_compile.codes import Code
from cudnn_compile.ir import Shape
from cudnn_compile.ops.base import FixedAxes, Use
from cudnn_compile.ops.channels import CHANNEL_SCALE, IMAGE, expect_per_channel, has_channels
from cudnn_compile.ops.instance_norm import OverSpace
from cudnn_compile.ops.norm import (
    BIAS,
    DY,
    EPSILON,
    STATISTICS,
    Norm,
    NormBackward,
    NormForward,
    PhasedNorm,
    Y,
    centred_statistics,
    saved_statistics,
)

_SCALE = CHANNEL_SCALE._replace(description="`[1, C, 1, ...]` with X's rank, or `[C]`.")


@dataclass(frozen=True)
class Grouping(Norm):
    """A norm that is `of_groups`, once the channels are split into [groups, channels of a group]."""

    groups: Annotated[int, "The number of groups of neighbouring channels. It divides C."]

    @property
    def of_groups(self) -> Norm:
        return SplitNorm() if isinstance(self, NormForward) else SplitNormBprop()

    def split_dim(self, port: str, dims: Mapping[str, Shape]) -> Shape:
        """The dims that a port has in `of_groups`."""
        batch, channels, *space = dims["X"]
        split, ones = (self.groups, channels // self.groups), [1] * len(space)
        if port in ("X", "Y", "DX", "DY"):
            return batch, *split, *space
        if port in STATISTICS:
            return batch, self.groups, 1, *ones
        return dims[port] if port == "EPSILON" else (1, *split, *ones)

    def terms(self, dims: Mapping[str, Shape]) -> int:
        return self.of_groups.terms({port: self.split_dim(port, dims) for port in dims})

    def check(self, use: Use) -> None:
        super().check(use)
        if self.groups < 1:
            use.fault(Code.INVALID_VALUE, "groups", f"`groups` is {self.groups}, but must be 1 or more")

    def fixed_axes(self, use: Use) -> Iterable[FixedAxes]:
        return [FixedAxes("X", slice(1, 2), "the number of channels")]

    def statistic_dim(self, use: Use) -> Shape | None:
        if not has_channels(use, "X"):
            return None
        batch, channels, *space = use.inputs["X"].dim
        if channels % self.groups:
            message = f"`groups` is {self.groups}, which does not divide the {channels} channels of {use.show('X')}"
            use.fault(Code.SHAPE_MISMATCH, "groups", message)
        expect_per_channel(use, "X", ["SCALE"], or_flat=True)
        return None if use.failed else (batch, self.groups, *[1] * len(space))


@dataclass(frozen=True)
class GroupNorm(Grouping, PhasedNorm):
    """LAYER_NORM's formula over each group's channels and the spatial axes, for each sample: `F.group_norm`."""

    tag = "GROUP_NORM"
    input_ports = (IMAGE, _SCALE, EPSILON, BIAS)
    output_ports = (Y, *centred_statistics("`[N, groups, 1, ...]`"))


@dataclass(frozen=True)
class GroupNormBprop(Grouping, NormBackward):
    """The gradients of GROUP_NORM."""

    tag = "GROUP_NORM_BPROP"
    input_ports = (DY, IMAGE, _SCALE, *saved_statistics("GROUP_NORM"))


@dataclass(frozen=True)
class SplitNorm(OverSpace, NormForward):
    """GROUP_NORM on an X of [N, groups, channels of a group, ...]. Only rewrites make this node."""

    tag, is_internal = GroupNorm.tag, True
    input_ports, output_ports = GroupNorm.input_ports, GroupNorm.output_ports


@dataclass(frozen=True)
class SplitNormBprop(OverSpace, NormBackward):
    """Likewise for GROUP_NORM_BPROP."""

    tag, is_internal = GroupNormBprop.tag, True
    input_ports = GroupNormBprop.input_ports
