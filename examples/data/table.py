"""Tables in CSV, TSV, JSON Lines and Parquet files."""

import csv
import io
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from examples.data.dataset import read_text_bytes


def read_cells(path: Path, separator: str | None = None) -> pd.DataFrame:
    """Every cell as text, by line number. The names of the columns, if any, are the first row.

    The suffix gives the format. A text file's `separator` is by default the commonest of comma,
    semicolon and tab in its first line. Empty rows are left out.
    """
    if has_names(path):
        if path.suffix.lower() == ".parquet":
            table = pd.read_parquet(path)
        else:
            table = pd.read_json(io.BytesIO(read_text_bytes(path)), lines=True, dtype=False)
        cells = pd.DataFrame([table.columns, *table.astype(object).to_numpy()], dtype=object)
    else:
        contents = read_text_bytes(path).decode()
        body = re.sub(r"\A( *\n)*", "", contents)
        separator = separator or max(",;\t", key=body.partition("\n")[0].count)
        # In most published TSV files a quote is just text.
        quoting: Any = csv.QUOTE_NONE if separator == "\t" else csv.QUOTE_MINIMAL
        options = {"header": None, "dtype": str, "na_filter": False, "skip_blank_lines": False}
        text = io.StringIO(body)
        cells = pd.read_csv(text, sep=separator, quoting=quoting, skipinitialspace=True, **options)
        cells.index += 1 + contents.count("\n") - body.count("\n")
    cells = cells.fillna("").astype(str).apply(lambda column: column.str.strip())
    return cells[(cells != "").any(axis=1)]


def has_names(path: Path) -> bool:
    """Whether the format names its columns."""
    return bool({s.lower() for s in path.suffixes} & {".parquet", ".jsonl", ".ndjson", ".json"})


def read_table(path: Path, columns: Sequence[str], numeric: Collection[str]) -> pd.DataFrame:
    """A table of known `columns` with no empty cell. The `numeric` ones are floats.

    It has just these columns in this order, or else a header that names or numbers them.
    """
    try:
        cells = read_cells(path)
    except pd.errors.ParserError as error:
        raise ValueError(f"{str(error).strip()}. Remove any title above the table") from None
    cells = cells.loc[:, (cells != "").any()]  # Spreadsheets may end each row with a separator.
    first = [cell.strip('"').lower() for cell in cells.iloc[0]] if len(cells) else []
    for names in [name.lower() for name in columns], list(map(str, range(len(columns)))):
        if set(names) <= set(first):
            cells = cells.iloc[1:, [first.index(name) for name in names]]
            break
    else:
        if len(first) != len(columns):
            raise ValueError(
                f"it has {len(first)} columns between commas, semicolons or tabs, not "
                f"{len(columns)}. Remove any title and any other column, such as row numbers, or "
                f"give it the header {','.join(columns)}"
            )
        if "" in first:
            raise ValueError(f"line {cells.index[0]} has an empty cell. Remove it if it is a title")
    table = cells.set_axis(list(columns), axis=1)
    for name in columns:
        check_cells(table[name], table[name] != "", "a value")
    for name in numeric:
        values = pd.to_numeric(table[name], errors="coerce").astype(float)
        header = f". A header must name {', '.join(columns)}" * (not np.isfinite(values[:1]).all())
        check_cells(table[name], np.isfinite(values), f"a number with a decimal point{header}")
        table[name] = values
    return table


def check_cells(column: pd.Series, valid: pd.Series, expected: str) -> None:
    """Raises `ValueError`, naming the line and the value, unless every cell is valid."""
    if not valid.all():
        line = valid.idxmin()
        raise ValueError(f"line {line} has {column[line]!r} for {column.name}, not {expected}")
