"""Tables for a paper, as LaTeX and as Markdown. Every cell stays text."""

import re
from collections.abc import Sequence
from pathlib import Path

from posetorch.app.console import cell
from posetorch.io.atomic import write_text

_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*`"}  # Special after \\, ! or ?.
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "°": r"\textdegree{}",
    }
)
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&$~!#@:]")


def _lines(rows: Sequence[Sequence[object]]) -> list[list[str]]:
    return [[" ".join(cell(value).split()) for value in row] for row in rows]


def latex(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """A tabular, with the rules of the package booktabs."""
    head, *body = (
        " & ".join(text.translate(_LATEX) for text in row) + r" \\"
        for row in _lines([header, *rows])
    )
    begin = r"\begin{tabular}{l" + "r" * (len(header) - 1) + "}"
    return "\n".join(
        [begin, r"\toprule", head, r"\midrule", *body, r"\bottomrule", "\\end{tabular}\n"]
    )


def markdown(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """A table with pipes, as GitHub reads them."""
    head, *body = ([_MARKDOWN.sub(r"\\\g<0>", text) for text in r] for r in _lines([header, *rows]))
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, rule, *body))


def write_tables(stem: Path, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Write `stem`.tex and `stem`.md."""
    write_text(stem.with_suffix(".tex"), latex(header, rows))
    write_text(stem.with_suffix(".md"), markdown(header, rows))
