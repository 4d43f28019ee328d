"""A picture in the languages of Mermaid and Graphviz."""

import re

from cudnn_compile.cli.drawing.picture import Box, Picture


def _lines(box: Box) -> tuple[str, ...]:
    return (*box.lines, f"step {', '.join(map(str, box.steps))}") if box.steps else box.lines


def _mermaid_text(text: str) -> str:
    """Labels are read as Markdown and HTML, so punctuation is escaped. An underscore within a word is safe."""
    return re.sub(r"[^\w ,.=\[\]]|(?<![^\W_])_|_(?![^\W_])|(?<=\d)\.(?= )", lambda match: f"#{ord(match[0])};", text)


def mermaid(picture: Picture) -> str:
    lines = ["flowchart TD"]
    for number, box in enumerate(picture.boxes):
        label = '"' + "<br>".join(map(_mermaid_text, _lines(box))) + '"'
        lines.append(f"  n{number}[{label}]" if box.role == "node" else f"  n{number}([{label}])")
        if box.steps:
            lines.append(f"  style n{number} fill:{box.colours[0]},stroke:{box.colours[1]},color:#000")
    lines += (f"  n{a.source} -->{f'|{a.port}|' if a.port else ''} n{a.target}" for a in picture.arrows)
    return "\n".join(lines) + "\n"


def _dot_text(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")


def dot(picture: Picture) -> str:
    lines = ["digraph {", '  node [shape=box, fontname="Helvetica"]', '  edge [fontname="Helvetica", fontsize=10]']
    for number, box in enumerate(picture.boxes):
        label, (fill, outline) = "\\n".join(map(_dot_text, _lines(box))), box.colours
        style = f'style=filled, fillcolor="{fill}", color="{outline}"' if box.role == "node" else "style=rounded"
        lines.append(f'  n{number} [label="{label}", {style}]')
    for arrow in picture.arrows:
        attributes = f' [label="{arrow.port}"]' if arrow.port else ""
        lines.append(f"  n{arrow.source} -> n{arrow.target}{attributes}")
    return "\n".join([*lines, "}"]) + "\n"


DIAGRAMS = {"mermaid": mermaid, "dot": dot}
