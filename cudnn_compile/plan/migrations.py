"""Brings the header of an older plan file up to the current format, one version at a time."""

from collections.abc import Callable, Iterator
from typing import Any

Header = dict[str, Any]


def _launches(header: Header) -> Iterator[dict[str, Any]]:
    return (launch for step in header["steps"] for launch in step["launches"])


def _from_format_1(header: Header) -> None:
    """Format 2 added a kernel's shared-memory carve-out."""
    for launch in _launches(header):
        if "cubin" in launch:
            launch.setdefault("carveout", None)


def _from_format_2(header: Header) -> None:
    """Format 3 added the kind of a launch, and the element size of a tensor map."""
    for launch in _launches(header):
        launch["kind"] = "kernel" if "cubin" in launch else "cudnn"
        for _, tensor_map in launch.get("maps", ()):
            tensor_map["element_bytes"] = 2


_MIGRATIONS: tuple[Callable[[Header], None], ...] = (_from_format_1, _from_format_2)
FORMAT_VERSION = len(_MIGRATIONS) + 1


def migrate(header: Header, version: int) -> None:
    """Changes in place a header that was written in format `version`."""
    for migration in _MIGRATIONS[version - 1 :]:
        migration(header)
