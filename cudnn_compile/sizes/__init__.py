"""Sizes that vary at run time: the parameters under a graph's `ranges`, and arithmetic over them."""

from cudnn_compile.sizes.bands import Band, Range, Requirement
from cudnn_compile.sizes.size import Size, gcd, is_always_less, least, most, parameters_of, typical, varies
from cudnn_compile.sizes.substitution import at, band_of, in_band, sizes_in, with_each_size

__all__ = [
    "Band",
    "Range",
    "Requirement",
    "Size",
    "at",
    "band_of",
    "gcd",
    "in_band",
    "is_always_less",
    "least",
    "most",
    "parameters_of",
    "sizes_in",
    "typical",
    "varies",
    "with_each_size",
]
