"""RNG."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

from cudnn_compile.codes import Code
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Shape, packed_strides
from cudnn_compile.ops.base import Inference, Op, Port, Result, Use
from cudnn_compile.ops.shapes import channels_last


@dataclass(frozen=True)
class Rng(Op):
    """Random numbers from Philox4x32-10. An element depends on the seed, the offset and its row-major index alone."""

    tag = "RNG"
    input_ports = (
        Port("Seed", "One integer.", optional=True, default_type=DType.INT64, data="bits"),
        Port(
            "Offset",
            "One integer. Each offset is an independent stream.",
            optional=True,
            default_type=DType.INT64,
            data="bits",
        ),
    )
    output_ports = (Port("Y", "Channels last from rank 4 up, else row-major. A float, except for BERNOULLI."),)
    shorthands: ClassVar[Mapping[str, object]] = {
        "dim": Annotated[Shape, "Y's dims, unless Y declares them."],
        "stride": Annotated[Shape, "Y's strides, unless Y declares them."],
    }

    varying_attributes = ("dim", "stride")

    distribution: Annotated[Literal["BERNOULLI", "UNIFORM", "NORMAL"], "UNIFORM is on [0, 1); NORMAL is standard."]
    bernoulli_probability: Annotated[float | None, "BERNOULLI, which requires it: the probability of a 1."] = None
    seed: Annotated[int | None, "A fixed seed, with offset 0, in place of the two ports."] = None

    def check(self, use: Use) -> None:
        self._check_probability(use)
        missing = [port.name for port in self.input_ports if port.name not in use.names]
        if self.seed is None and missing:
            message = f"{' and '.join(missing)} must be connected"
            use.fault(Code.MISSING_PORT, "inputs", message, "connect Seed and Offset, or set the `seed` attribute")
        elif self.seed is not None and len(missing) < 2:
            use.fault(Code.CONFLICTING_KEYS, "seed", "`seed` stands in place of the ports Seed and Offset: give one")
        y, stride = use.outputs["Y"], use.given.get("stride")
        if not (dim := use.given.get("dim") or y.dim):
            use.fault(Code.MISSING_DIM, "Y", f"Y `{y.name}` has no dims", "give the node a `dim`")
        elif min(dim) < 1:
            use.fault(Code.INVALID_VALUE, "dim", f"`dim` is {list(dim)}, but each size must be at least 1")
        elif stride and (len(stride) != len(dim) or min(stride) < 0):
            message = f"`stride` is {list(stride)}, but needs a step of 0 or more for each axis of {list(dim)}"
            use.fault(Code.INVALID_VALUE, "stride", message)

    def _check_probability(self, use: Use) -> None:
        key, probability = "bernoulli_probability", self.bernoulli_probability
        if self.distribution != "BERNOULLI":
            if probability is not None:
                use.fault(Code.UNUSED_ATTRIBUTE, key, f"`{key}` has no effect on {self.distribution}")
        elif probability is None:
            use.fault(Code.MISSING_KEY, "distribution", f"BERNOULLI needs `{key}`")
        elif not 0 <= probability <= 1:
            use.fault(Code.INVALID_VALUE, key, f"`{key}` is {probability}, but must be from 0 to 1")

    def infer(self, use: Use) -> Inference | None:
        for port in use.inputs:
            use.expect_scalar(port)
            use.expect_type(port, DType.INT64, DType.INT32)
        dim = use.given.get("dim") or use.outputs["Y"].dim
        assert dim is not None
        stride = use.given.get("stride") or (channels_last(dim) if len(dim) >= 4 else packed_strides(dim))
        is_bernoulli = self.distribution == "BERNOULLI"
        op = self if is_bernoulli else replace(self, bernoulli_probability=None)
        return op, {"Y": Result(dim, stride, float_only=not is_bernoulli)}
