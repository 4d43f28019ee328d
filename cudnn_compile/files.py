"""Writing files so that nothing is lost: a failure leaves what was there, and only an earlier output is replaced."""

import os
import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from cudnn_compile.diagnostics import UsageError


def check_output(path: Path, kind: str, is_of_kind: Callable[[Path], bool], inputs: Iterable[Path] = ()) -> None:
    """Raises UsageError if `path` cannot be written, or is one of `inputs`, or holds anything but `kind`.

    Links are followed. It changes nothing, so a command calls it before its work.
    """
    try:
        if path.is_dir():
            raise UsageError(f"cannot write {path}: it is a folder")
        if path.is_file():
            for source in inputs:
                if source.exists() and path.samefile(source):
                    raise UsageError(f"writing {path} would replace the input {source}; choose another output")
            if path.stat().st_size and not is_of_kind(path):
                raise UsageError(f"{path} exists and is not {kind}; remove it, or choose another output")
        elif path.exists():
            return  # a device or a pipe is written to, not replaced
        folder = next(folder for folder in Path(os.path.realpath(path)).parents if folder.exists())
        if not folder.is_dir():
            raise UsageError(f"cannot write {path}: {folder} is not a folder")
        if not os.access(folder, os.W_OK | os.X_OK):
            raise UsageError(f"cannot write {path}: the folder {folder} is not writable")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def refuse_model(path: Path) -> None:
    """For whatever reads a graph or a plan, and is given a model."""
    if path.suffix.lower() in (".onnx", ".pt2"):
        command = f"cudnn-compile import {shlex.quote(str(path))} -o DIR"
        raise UsageError(f"{path} is a model, not a graph or a plan; run: {command}")


def first_bytes(path: Path, count: int) -> bytes:
    with path.open("rb") as file:
        return file.read(count)


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Replaces `path` with `data`, all at once or not at all. Creates missing folders."""
    with replacing(path) as written:
        written.write_bytes(data)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a file to write, which takes the place of `path` if the block ends without an error."""
    target = Path(os.path.realpath(path))
    temporary = target.parent / f".{os.urandom(8).hex()}.tmp"
    try:
        if target.exists() and not target.is_file():  # a device or a pipe must not be replaced
            yield target
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary.touch(exist_ok=False)
            mode = temporary.stat().st_mode
            yield temporary
            temporary.chmod(mode)  # a library may have put a private file there
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
