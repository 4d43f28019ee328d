"""Groups of tensors."""

from collections.abc import Iterable


class DisjointSets:
    """Union-find over names."""

    def __init__(self) -> None:
        self._parents: dict[str, str] = {}

    def root(self, name: str) -> str:
        path = []
        while name in self._parents:
            path.append(name)
            name = self._parents[name]
        self._parents.update(dict.fromkeys(path, name))
        return name

    def join(self, names: Iterable[str]) -> None:
        roots = list(dict.fromkeys(map(self.root, names)))
        for other in roots[1:]:
            self._parents[other] = roots[0]
