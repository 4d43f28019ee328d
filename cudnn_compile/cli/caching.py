"""The options that choose a cache."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from cudnn_compile.cache.location import VARIABLE
from cudnn_compile.cli.options import single_option
from cudnn_compile.diagnostics import UsageError

cache_dir_option = single_option(
    "--cache-dir",
    metavar="DIR",
    type=click.Path(readable=False, path_type=Path),
    help=f"The cache's folder.  [default: ${VARIABLE}, or else the user's cache folder]",
)


def cache_options(command: Callable[..., Any]) -> Callable[..., Any]:
    return cache_dir_option(click.option("--no-cache", is_flag=True, help="Neither read nor write a cache.")(command))


def chosen_cache(cache_dir: Path | None, no_cache: bool) -> bool | Path:
    if no_cache and cache_dir is not None:
        raise UsageError("--cache-dir and --no-cache contradict each other: give one")
    return not no_cache and (cache_dir or True)
