"""Names that are valid in a graph file, and unique."""

from collections.abc import Iterable

from cudnn_compile.spec.limits import NAME_LENGTH


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._copies = dict.fromkeys([*taken, "__metadata__"], 0)  # a .safetensors file keeps that key for itself

    def fresh(self, wanted: str) -> str:
        """A name that is not yet taken."""
        stem = "".join(each if each.isprintable() else "_" for each in wanted)[: NAME_LENGTH - 16] or "tensor"
        name = stem
        while name in self._copies:
            self._copies[stem] += 1
            name = f"{stem}_{self._copies[stem]}"
        self._copies[name] = 0
        return name
