"""A table with its notes as text, Markdown, LaTeX or CSV. In each, users' text stays text."""

import csv
import html
import io
import re
from collections.abc import Mapping, Sequence
from typing import Literal, get_args

from roicache.runtime.errors import unknown_name
from roicache.runtime.terminal import printable

from .metrics import format_table

Style = Literal["text", "markdown", "latex", "csv"]
Cell = str | int | float
_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: "{" + character + "}" for character in "[]*"},  # or the line break before would take them
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


def _one_line(cell: Cell) -> str:
    return printable(" ".join(str(cell).split()))


def _markdown(cell: Cell) -> str:
    text = re.sub(r"[\\`*_\[\]|~$#]|:(?=//)|(?<=www)\.", r"\\\g<0>", _one_line(cell))
    return html.escape(text, quote=False)


def _latex(cell: Cell) -> str:
    return re.sub(r"(?<!\S)-(?=\d+\.\d(?!\S))", "$-$", _one_line(cell).translate(str.maketrans(_LATEX)))


def _spreadsheet(cell: Cell) -> Cell:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(cell, str):
        return round(cell, 4)
    return "'" + text if (text := _one_line(cell)).startswith(("=", "+", "-", "@")) else text


def format_document(
    style: Style,
    table: Sequence[Sequence[Cell]],
    text_columns: int,
    notes: Sequence[str] = (),
    lists: Mapping[str, Sequence[str]] | None = None,
) -> str:
    """The table's first line is its header. LaTeX has the notes as comments and no lists; CSV has only the table."""
    numbers, lists = len(table[0]) - text_columns, lists or {}
    match style:
        case "text":
            lines = [format_table([list(map(_one_line, line)) for line in table], text_columns), *map(_one_line, notes)]
            for title, items in lists.items():
                lines += ["", _one_line(title), *(f"  {_one_line(item)}" for item in items)]
        case "markdown":
            cells = [list(map(_markdown, line)) for line in table]
            cells.insert(1, ["---"] * text_columns + ["--:"] * numbers)
            lines = [*(f"| {' | '.join(line)} |" for line in cells), "", *(f"- {_markdown(note)}" for note in notes)]
            for title, items in lists.items():
                lines += ["", f"**{_markdown(title)}**", "", *(f"- {_markdown(item)}" for item in items)]
        case "latex":
            header, *body = (" & ".join(map(_latex, line)) + r" \\" for line in table)
            lines = [rf"\begin{{tabular}}{{{'l' * text_columns}{'r' * numbers}}}", r"\hline", header, r"\hline"]
            lines += [*body, r"\hline", r"\end{tabular}", *(f"% {_latex(note)}" for note in notes)]
        case "csv":
            csv.writer(buffer := io.StringIO(), lineterminator="\n").writerows(map(_spreadsheet, row) for row in table)
            lines = [buffer.getvalue().removesuffix("\n")]
        case _:
            raise unknown_name("format", style, get_args(Style))
    return "\n".join(lines)
