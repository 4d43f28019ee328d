"""A plan as one web page, with no script and nothing to fetch. It is built as a tree, so text stays text."""

from collections import defaultdict
from importlib.resources import files
from xml.etree.ElementTree import Element, SubElement, tostring

from cudnn_compile.cli import plans
from cudnn_compile.cli.drawing import layout
from cudnn_compile.cli.drawing.layout import LINE_HEIGHT, PADDING, Cell
from cudnn_compile.cli.drawing.picture import Arrow, Picture, colours
from cudnn_compile.cli.reports import plural
from cudnn_compile.plan.plan_file import PlanFile
from cudnn_compile.sizes.bands import show_setting

_MOST_OPEN = 2  # in a plan of up to this many steps, the lists of candidates start open


def _add(parent: Element, tag: str, text: str | None = None, **attributes: str | float) -> Element:
    """`tag` may have a class, as in `p.note`."""
    name, _, kind = tag.partition(".")
    values = {key: value if isinstance(value, str) else f"{value:.1f}" for key, value in attributes.items()}
    element = SubElement(parent, name, {"class": kind} if kind else {}, **values)
    element.text = text
    return element


def _palette(fill: str, outline: str) -> str:
    return f"--fill:{fill};--line:{outline}"


def _microseconds(time_us: float | None) -> str:
    if time_us is None:
        return ""
    return f"{time_us:,.1f} µs" if time_us >= 1 else f"{time_us:.2g} µs"


def _size(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count:,} B"


def _draw_arrow(svg: Element, arrow: Arrow, route: list[Cell], end: float) -> None:
    source, *passed, target = route
    x, y = source.x, source.y + source.height
    path = f"M{x:.1f} {y:.1f}"
    for to_x, top, bottom in (*((c.x, c.y, c.y + c.height) for c in passed), (end, target.y - 12, target.y - 5)):
        path += f"C{x:.1f} {(y + top) / 2:.1f} {to_x:.1f} {(y + top) / 2:.1f} {to_x:.1f} {top:.1f}V{bottom:.1f}"
        x, y = to_x, bottom
    _add(_add(svg, "path.arrow", d=path), "title", arrow.tensor)
    _add(svg, "path.head", d=f"M{x:.1f} {target.y:.1f}l-3.5 -6h7z")
    if arrow.port:
        _add(svg, "text.port", arrow.port, x=x + 6, y=target.y - 3)


def _draw_box(svg: Element, cell: Cell, anchored: set[int]) -> None:
    box = cell.box
    assert box
    group = _add(svg, f"a.{box.role}", style=_palette(*box.colours))
    _add(group, "title", "\n".join([*box.lines, *(f"step {number}" for number in box.steps)]))
    left, top = cell.x - cell.width / 2, cell.y + PADDING - 4
    _add(group, "rect", x=left, y=cell.y, width=cell.width, height=cell.height, rx=4 if box.role == "node" else 14)
    for number, line in enumerate(box.lines, 1):
        _add(group, "text", layout.shortened(line), x=left + 2 * PADDING, y=top + number * LINE_HEIGHT)
    if box.steps:
        group.set("href", f"#step-{box.steps[-1]}")
        _add(group, "text.badge", layout.badge(box), x=left + cell.width - PADDING, y=top + LINE_HEIGHT)
    for number in set(box.steps) - anchored:
        anchored.add(number)
        _add(group, "rect.mark", id=f"nodes-{number}", x=left, y=cell.y, width=cell.width, height=cell.height, rx=4)


def _draw(parent: Element, picture: Picture) -> None:
    cells, routes, width, height = layout.lay_out(picture)
    # It shrinks to fit, but only while its text stays legible.
    size = f"max-width:{width:.0f}px;min-width:{0.8 * width:.0f}px"
    svg = _add(parent, "svg", viewBox=f"0 0 {width:.0f} {height:.0f}", style=size)
    arriving = defaultdict(list)
    for arrow, route in routes:
        arriving[route[-1]].append((arrow, route))
    for target, arrows in arriving.items():
        for place, (arrow, route) in enumerate(sorted(arrows, key=lambda entry: entry[1][-2].x)):
            _draw_arrow(svg, arrow, route, target.x + target.width * ((place + 0.5) / len(arrows) - 0.5))
    anchored: set[int] = set()
    for cell in cells:
        if cell.box:
            _draw_box(svg, cell, anchored)


def _table(parent: Element, kind: str, heads: tuple[str, ...], rows: list[tuple[str, ...]]) -> None:
    table = _add(parent, f"table.{kind}")
    for tag, cells in (("th", heads), *(("td", row) for row in rows)):
        line = _add(table, "tr")
        for text in cells:
            _add(line, tag, text)


def _describe_step(parent: Element, folded: plans.FoldedStep, longest_us: float, is_open: bool) -> None:
    step, number = folded.step, folded.numbers[0]
    card = _add(parent, "article", id=f"step-{number}", style=_palette(*colours(number)))
    heading = _add(card, "h3")
    _add(heading, "a", folded.title.capitalize(), href=f"#nodes-{number}")
    _add(heading, "span.engine", step.engine)
    _add(heading, "span.time", _microseconds(step.time_us) or ("once" if step.once else "not timed"))
    bar = _add(card, "div.bar")
    for kind, time_us in (("taken", step.time_us or 0), ("floor", step.floor_us)):
        _add(bar, f"div.{kind}", style=f"width:{time_us / longest_us:.1%}")
    facts = [f"floor {_microseconds(step.floor_us)}"]
    facts += [f"{step.floor_us / step.time_us:.0%} of the floor's speed"] if step.time_us else []
    facts += [step.kind if step.finished else f"{step.kind}, until a GPU lists cuDNN's engines"]
    _add(card, "p", " · ".join(facts))
    _add(card, "p.names", ", ".join(step.nodes))
    if cudnn_trial := plans.best_cudnn_trial(step):
        _add(card, "p", f"beat {plans.trial_line(cudnn_trial, 'µs')}")
    if step.trials:
        details = _add(card, "details", **({"open": ""} if is_open else {}))
        _add(details, "summary", f"{plural(len(step.trials), 'candidate')} lost")
        rows: list[tuple[str, ...]] = [(t.engine, _microseconds(t.time_us), t.lost or "") for t in step.trials]
        _table(_add(details, "div"), "lost", ("Engine", "Time", "Why"), rows)


def _describe_bands(parent: Element, plan: PlanFile) -> None:
    _add(parent, "h2", plural(len(plan.bands), "band"))
    _add(parent, "p", "Each has steps of its own. inspect --set draws those of any size.")
    rows: list[tuple[str, ...]] = [
        (
            str(part.band),
            show_setting(plans.sizes_of(part)),
            str(len(part.steps)),
            _microseconds(plans.total_us(part)),
            _microseconds(part.floor_us),
        )
        for part in plans.each_band(plan)
    ]
    _table(parent, "tensors", ("Sizes", "Timed at", "Steps", "Time", "Floor"), rows)


def _describe(parent: Element, plan: PlanFile, fold: bool) -> None:
    if plan.bands:
        _describe_bands(parent, plan)
    shown = plan.at()
    _add(parent, "h2", plural(len(shown.steps), "step"))
    if shown.band:
        _add(parent, "p", f"For {plans.band_text(shown.band)}.")
    _add(parent, "p", "A bar is a step's time; its dark part is the least this GPU could take.")
    for line in plans.persistent_lines(plan):
        _add(parent, "p", line.strip())
    longest_us = max(max(step.time_us or 0, step.floor_us) for step in shown.steps) or 1
    for folded in plans.folded_steps(shown.steps, fold=fold):
        _describe_step(parent, folded, longest_us, len(shown.steps) <= _MOST_OPEN)
    _add(parent, "h2", "Tensors")
    rows: list[tuple[str, ...]] = [
        (t.name, t.role + plans.alias_note(t), t.dtype.name, str(list(t.dim)), str(list(t.stride)))
        for t in plans.folded_tensors(plan.tensors, fold=fold)
    ]
    _table(parent, "tensors", ("Name", "Role", "Type", "Dims", "Strides"), rows)


def page(plan: PlanFile, picture: Picture, *, fold: bool = True) -> str:
    root = Element("html", lang="en")
    head, body = _add(root, "head"), _add(root, "body")
    _add(head, "meta", charset="utf-8")
    _add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    _add(head, "title", plan.name)
    _add(head, "style", files(__package__).joinpath("page.css").read_text("utf-8"))
    header = _add(body, "header")
    titles = _add(header, "div.titles")
    _add(titles, "h1", plan.name)
    _add(titles, "p", plans.state(plan))
    _add(titles, "p", plans.choices(plan))
    if plan.ranges:
        _add(titles, "p", plans.ranges_text(plan.ranges))
    figures = {
        "sum of steps": _microseconds(plans.total_us(plan.at())),
        "floor": _microseconds(plan.floor_us),
        "workspace": _size(plan.workspace.size),
    }
    for label, value in figures.items():
        if value:
            _add(_add(header, "div.figure", value), "p", label)
    main = _add(body, "main")
    _draw(_add(main, "section.graph"), picture)
    _describe(_add(main, "section.facts"), plan, fold)
    return f"<!DOCTYPE html>\n{tostring(root, encoding='unicode', method='html')}\n"
