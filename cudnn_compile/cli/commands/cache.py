"""`cudnn-compile cache`."""

import json
import math
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import click

from cudnn_compile.cache import upkeep
from cudnn_compile.cache.entries import UNFINISHED, Entry
from cudnn_compile.cache.store import PLANS, REGIONS, Store
from cudnn_compile.cli import plans
from cudnn_compile.cli.caching import cache_dir_option
from cudnn_compile.cli.commands._cache_build import Failures, build, sweep_points
from cudnn_compile.cli.options import format_option, single_option
from cudnn_compile.cli.reports import plural
from cudnn_compile.diagnostics import UsageError

_LISTED = ("name", "params", "device", "cudnn_version", "settings", "libraries", "tuned", "verified")


@click.group()
def command() -> None:
    """Build and look after folders of plans."""


command.add_command(build)


def _existing(folder: Path | None) -> Store:
    """The user's cache may not be there yet; a folder that is named must be."""
    store = Store(folder)
    if store.folder.exists() and not store.folder.is_dir():
        raise UsageError(f"{store.folder} is not a folder")
    if folder is not None and not folder.exists():
        raise UsageError(f"{folder} is not a folder: it does not exist")
    return store


def _size(count: int) -> str:
    return f"{count / 2**20:.1f} MiB"


def _row(entry: Entry) -> dict[str, Any]:
    return {
        **{key: entry.header[key] for key in _LISTED},
        "ranges": entry.ranges,
        "finished": entry.merit.level != UNFINISHED,
        "needs_cudnn": entry.needs_cudnn,
        "key": entry.header["cache_key"],
        "path": str(entry.path),
        "bytes": len(entry.data),
    }


def _line(entry: Entry) -> str:
    options = {key: value for key, value in entry.header["settings"].items() if key != "effort"}
    ranges = (f"any {name} from {low} to {high}" for name, (low, high) in entry.ranges.items())
    facts = [*ranges, entry.requirements, str(entry.merit), *plans.chosen_values(options.items())]
    if entry.merit.is_outdated:
        facts.append(f"from release {entry.header['libraries']['cudnn_compile']}")
    return f"{entry}: {', '.join(facts)}"


@command.command("list")
@cache_dir_option
@format_option("text", "json")
def list_entries(cache_dir: Path | None, output_format: str) -> None:
    """List the plans in a cache."""
    store, listed = _existing(cache_dir), []
    for _, found in upkeep.examine(store, PLANS):
        if isinstance(found, Entry):
            listed.append((_row(found), _line(found)))
        else:
            click.echo(f"damaged entry: {found}", err=True)
    listed.sort(key=lambda each: (each[0]["name"], list(each[0]["params"].values()), each[1]))
    if output_format == "json":
        click.echo(json.dumps([row for row, _ in listed], indent=2))
        return
    for _, line in listed:
        click.echo(line)
    regions = [path.lstat().st_size for path in store.paths(REGIONS)]
    click.echo(
        f"{store.folder}: {plural(len(listed), 'plan')} ({_size(sum(row['bytes'] for row, _ in listed))}), "
        f"{plural(len(regions), 'tuned region')} ({_size(sum(regions))})"
    )


@command.command()
@cache_dir_option
@format_option("text", "json")
def verify(cache_dir: Path | None, output_format: str) -> None:
    """Check that each entry is whole, and filed under its own key. Needs no GPU."""
    store = _existing(cache_dir)
    results = [
        {"path": str(path), "error": None if isinstance(found, Entry) else str(found)}
        for path, found in upkeep.examine(store, PLANS, REGIONS, deeply=True)
    ]
    errors = [result["error"] for result in results if result["error"]]
    if output_format == "json":
        click.echo(json.dumps(results, indent=2))
    else:
        for error in errors:
            click.echo(f"damaged entry: {error}")
        remedy = "; `cache build` rebuilds plans, and `cache prune` removes them" if errors else ""
        click.echo(f"{store.folder}: {len(results) - len(errors)} whole, {len(errors)} damaged{remedy}")
    sys.exit(bool(errors))


@command.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True, type=click.Path(path_type=Path))
@cache_dir_option
def merge(sources: tuple[Path, ...], cache_dir: Path | None) -> None:
    """Copy into the cache each entry of other caches that is new or better."""
    store, others = Store(cache_dir), list(map(_existing, sources))
    tally: Counter[bool | None] = Counter()
    for other in others:
        for outcome in upkeep.merge(other, store):
            if not isinstance(outcome, bool):
                click.echo(f"damaged entry: {outcome}", err=True)
            tally[outcome if isinstance(outcome, bool) else None] += 1
    damaged = f", {tally[None]} damaged" if tally[None] else ""
    click.echo(f"{store.folder}: {tally[True]} copied, {tally[False]} no better than its own{damaged}")
    sys.exit(bool(damaged))


@command.command()
@cache_dir_option
@click.option("--dry-run", "-n", is_flag=True, help="List what would go, and remove nothing.")
@click.option("--all", "everything", is_flag=True, help="Every entry.")
@click.option("--regions", is_flag=True, help="Tuned regions, which only speed up later builds.")
@single_option("--gpu", metavar="TEXT", help="Entries for a GPU whose model has this text, such as H200.")
@single_option("--cudnn", "cudnn_version", metavar="VERSION", help="Entries that need this cuDNN, such as 9.19.")
@single_option(
    "--older-than", "older_than_days", metavar="DAYS", type=click.FloatRange(min=0), help="Entries written earlier."
)
@click.option(
    "--unused-by",
    metavar="PATH",
    multiple=True,
    type=click.Path(path_type=Path),
    help="Plans that are no point of these graphs' sweeps. May be repeated.",
)
def prune(cache_dir: Path | None, dry_run: bool, unused_by: tuple[Path, ...], **conditions: Any) -> None:
    """Remove the entries that meet every condition given, and those that nothing can use.

    With no condition, only damaged entries, interrupted writes and the regions of earlier releases go. Files that are
    not the cache's are never touched.
    """
    store, failures = _existing(cache_dir), Failures()
    if "" in (conditions["gpu"], conditions["cudnn_version"]):
        raise UsageError("--gpu and --cudnn take a text that is not empty")
    if math.isnan(conditions["older_than_days"] or 0):
        raise UsageError("--older-than takes a number of days")
    used = {upkeep.graph_key(graph) for graph, _ in sweep_points(unused_by, {}, {}, failures)} if unused_by else None
    if failures:
        click.echo(f"Nothing was removed: {failures[0]}", err=True)
        sys.exit(1)
    verb, sizes = "would remove" if dry_run else "removed", []
    for path, description in upkeep.prunable(store, upkeep.Selection(unused_by=used, **conditions)):
        sizes.append(path.lstat().st_size)
        if not dry_run:
            upkeep.remove(store, path)
        click.echo(f"{verb} {path.relative_to(store.folder)}: {description}")
    if not dry_run:
        upkeep.remove_unused_records(store)
    click.echo(f"{store.folder}: {verb} {plural(len(sizes), 'file')} ({_size(sum(sizes))})")
