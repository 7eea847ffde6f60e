"""CSV tables, as spreadsheets save them and as spreadsheets may open them."""

import csv
import io
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from posetorch.core import limits
from posetorch.core.errors import InputError
from posetorch.io.atomic import write_text
from posetorch.io.text import read_text

_FORMULA = re.compile(r"'*\s*[=+\-@\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)


@dataclass
class Table:
    """Columns of text by lower-case name, and each row's number in the file."""

    path: Path
    columns: dict[str, list[str]]
    rows: list[int]

    def where(self, index: int, column: str) -> str:
        """A cell's place, for a message."""
        return f"{self.path}, row {self.rows[index]}, column {column}"

    def numbers(self, column: str) -> list[float]:
        """A column of finite numbers, with a decimal point or a decimal comma."""
        values, has_points = [], any("." in text for text in self.columns[column])
        for index, text in enumerate(self.columns[column]):
            # Beside decimal points, a comma may mark thousands, so it is not guessed at.
            plain = text if has_points else text.replace(",", ".")
            plain = plain.replace("\N{MINUS SIGN}", "-").rstrip("° ")
            if not (_NUMBER.fullmatch(plain) and math.isfinite(float(plain))):
                got = repr(text) if text else "an empty cell"
                raise InputError(f"{self.where(index, column)}: expected a number, got {got}")
            values.append(float(plain))
        return values


def read_table(path: str | Path, key: str) -> Table:
    """Read the table whose header is the first row that has the column `key`."""
    file = limits.readable(path, limits.TABLE_BYTES)
    text = read_text(file)
    try:
        for delimiter in ",;\t|":
            lines = io.StringIO(text, newline=None)
            rows = enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1)
            for _, cells in rows:
                header = [cell.strip().lower() for cell in cells]
                if key in header:
                    return _body(file, header, rows)
    except csv.Error as error:
        raise InputError(f"{path}: not a readable CSV table ({error})") from error
    raise InputError(f"{path}: expected a CSV table with a column named {key!r}")


def _body(path: Path, header: list[str], rows: Iterator[tuple[int, list[str]]]) -> Table:
    for name in filter(None, header):
        if header.count(name) > 1:
            raise InputError(f"{path}: the column {name!r} appears twice")
    table = Table(path, {name: [] for name in header if name}, [])
    for number, raw in rows:
        cells = [_unescape(cell.strip()) for cell in raw]
        if not any(cells) or [cell.lower() for cell in cells] == header:
            continue
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, row {number}: {len(cells)} cells under {len(header)} columns;"
                " is there an unquoted decimal comma?"
            )
        cells += [""] * len(header)
        table.rows.append(number)
        for name, cell in zip(header, cells, strict=False):
            if name:
                table.columns[name].append(cell)
    limits.within(len(table.rows), limits.VIEWS, "rows", path)
    return table


def _unescape(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _escape(value: object) -> object:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.9g}"
    if isinstance(value, str) and _FORMULA.match(value):
        return value if all(map(_NUMBER.fullmatch, value.split(" "))) else f"'{value}"
    return value


def write_table(path: str | Path, columns: Mapping[str, Sequence[object]]) -> None:
    """Write `columns`. Text that would run as a formula gets a leading apostrophe."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in (list(columns), *zip(*columns.values(), strict=True)):
        writer.writerow(map(_escape, row))
    write_text(path, text.getvalue())
