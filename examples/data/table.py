"""Tables in text files."""

import csv
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import pandas as pd


def read_table(path: Path, columns: Sequence[str], numeric: Collection[str]) -> pd.DataFrame:
    """Reads a UTF-8 table with no empty cell, compressed or not.

    Commas, semicolons or tabs separate the cells. There may be a title, a header, and a first
    column of row numbers. The result is indexed by line number. `numeric` columns are floats and
    the others strings.
    """
    rows, names = _read_rows(path, len(columns)), [name.lower() for name in columns]
    order: Sequence[int] = range(len(columns))
    positions = [str(position) for position in order]  # The header that pandas gives a matrix.
    first = next(iter(rows.values()), [])
    header = [cell.lower() for cell in first[-len(columns) :]]
    if header == positions or sorted(header) == sorted(names):
        rows = {line: row for line, row in rows.items() if row != first}
        order = order if header == positions else [header.index(name) for name in names]
    elif len(header) == len(columns) and not any(map(_is_number, header)):
        raise ValueError(
            f"line {min(rows)} is a header with other names than {', '.join(columns)}. "
            "Remove any other column, or the header if the columns are in that order"
        )
    if not rows:
        raise ValueError("it has no rows")
    labels = {row[0] for row in rows.values() if len(row) > len(columns) and row[0].isdigit()}
    numbered = len(labels) == len(rows)
    for line, row in rows.items():
        if len(row) - numbered != len(columns) or "" in row:
            raise ValueError(
                f"line {line} does not have {len(columns)} values separated by commas, semicolons "
                f"or tabs, but {len(row) - numbered - row.count('')}"
            )
    cells = pd.DataFrame(rows.values(), index=list(rows), dtype=str).iloc[:, int(numbered) :]
    table = cells.iloc[:, list(order)].set_axis(list(columns), axis=1)
    for name in numeric:
        values = pd.to_numeric(table[name], errors="coerce").astype(float)
        check_cells(table[name], np.isfinite(values), "a number")
        table[name] = values
    return table


def _read_rows(path: Path, width: int) -> dict[int, list[str]]:
    """The cells by line number, without empty lines or a title."""
    # pandas unpacks and decodes the file, but would take a title's width for the table's.
    lines = pd.read_csv(
        path,
        sep="\x1f",
        names=["line"],
        dtype=str,
        na_filter=False,
        skip_blank_lines=False,
        quoting=csv.QUOTE_NONE,
    ).line.tolist()
    sample = "".join(lines[:100])  # Where another separator is common, commas are decimal marks.
    separator = max(",;\t", key=lambda c: sample.count(c) * (1 if c == "," else 2))
    rows: dict[int, list[str]] = {}
    for number, line in enumerate(lines, 1):
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        row = [cell.strip() for cell in cells]
        while row and not row[-1]:
            row.pop()
        is_title = not rows and len(re.findall(r"[^\s,;]+", line)) < width
        if row and not (is_title and not _is_number(row[0])):
            rows[number] = row
    return rows


def _is_number(cell: str) -> bool:
    return bool(re.match(r"[-+]?\.?\d", cell))


def check_cells(column: pd.Series, valid: pd.Series, expected: str) -> None:
    """Raises `ValueError`, naming the line and the value, unless every cell is valid."""
    if not valid.all():
        line = valid.idxmin()
        raise ValueError(f"line {line} has {column[line]!r} for {column.name}, not {expected}")
