"""The options and arguments that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])


def _only_value(ctx: click.Context, param: click.Parameter, values: tuple[Any, ...]) -> Any:
    if others := [value for value in values[1:] if value != values[0]]:
        raise click.BadParameter(f"it takes one value, but is given both {values[0]} and {others[0]}")
    return values[0] if values else None


def single_option(*names: str, default: str | None = None, **attributes: Any) -> Callable[[Command], Command]:
    """An option with one value. Given two, click would keep the last and say nothing."""
    if default is not None:
        attributes |= {"default": [default], "show_default": True}
    return click.option(*names, multiple=True, callback=_only_value, **attributes)


def parse_settings(ctx: click.Context, param: click.Parameter, settings: tuple[str, ...]) -> dict[str, int]:
    params: dict[str, int] = {}
    for setting in settings:
        name, _, value = map(str.strip, setting.partition("="))
        try:
            number = int(value)
        except ValueError:
            raise click.BadParameter(f"{setting!r} is not NAME=INTEGER, such as T=16") from None
        if params.setdefault(name, number) != number:
            raise click.BadParameter(f"{name} is given both {params[name]} and {number}")
    return params


set_option = click.option(
    "--set",
    "params",
    metavar="K=V",
    multiple=True,
    callback=parse_settings,
    help="Override one of a graph's `params`. May be repeated.",
)
paths_argument = click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(path_type=Path))


def format_option(*formats: str) -> Callable[[Any], Any]:
    """`--format`, passed as `output_format`. The first format is the default."""
    choice = click.Choice(formats, case_sensitive=False)
    return single_option("--format", "output_format", type=choice, default=formats[0])
