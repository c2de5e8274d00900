"""Tables with a text, or a pair of texts, and a label on each row."""

import contextlib
import re
import sys
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from examples.data.table import has_names, read_cells

Label = int | str
Text = str | tuple[str, ...]

_USUAL = {
    "text": {"text", "sentence", "review", "content", "question"},
    "label": {"label", "labels", "class", "category", "target", "sentiment"},
}
_MISSING = re.compile(r"na|nan|#?n/a|null|#[a-z/0]+[!?]")  # As R, pandas and spreadsheets write it.
_ASK = "Name them with --text and --label; in a file with no header, by their places from 1"


def read_pairs(
    path: Path, text: Sequence[str] = (), label: str | None = None
) -> list[tuple[Text, Label]]:
    """Each row's text and label. Rows that lack either are left out, with a note.

    `text` and `label` are the columns' names, or their places if the file has no header. The labels
    are all integers, or else all lower-case strings.
    """
    by_place = bool(text and label) and all(name.isdecimal() for name in (*text, label or ""))
    table = _read(path, header=not by_place)
    texts = [_column(table, name, "text") for name in text or [None]]  # type: ignore[list-item]
    named = _column(table, label, "label")
    if unused := [c for c in table if c not in (*texts, named) and not c.startswith("unnamed")]:
        _note(path, f"left out the column(s) {', '.join(unused)}")
    labels = {row: _clean(cell) for row, cell in table[named].items()}
    complete = (table[texts] != "").all(axis=1)
    labels = {row: value for row, value in labels.items() if value != "" and complete[row]}
    if not labels:
        raise ValueError("no row has both a text and a label")
    if blank := set(table.index) - set(labels):
        _note(path, f"left out {len(blank)} row(s) with no text or no label, from row {min(blank)}")
    words = _check_labels(labels)
    rows = table.loc[list(labels), texts].itertuples(index=False, name=None)
    return [
        (row if len(row) > 1 else row[0], str(value) if words else value)
        for row, value in zip(rows, labels.values(), strict=True)
    ]


def _read(path: Path, header: bool) -> pd.DataFrame:
    """The rows, numbered from 1, under the lower-case names or else the places of the columns."""
    if not header and has_names(path):
        raise ValueError("its columns have names: give those to --text and --label")
    cells = read_cells(path, None if header else "\t" if ".tsv" in path.name.lower() else ",")
    names = [str(i + 1) for i in cells]
    if header and len(cells):
        names = [name.strip('" ').lower() or f"unnamed {i}" for i, name in enumerate(cells.iloc[0])]
        cells = cells.iloc[1:].set_axis(cells.index[1:] - cells.index[0])
    return cells.set_axis(names, axis=1)


def _column(table: pd.DataFrame, name: str | None, kind: str) -> str:
    """The column `name`, or else the only one that has a usual name for its `kind`."""
    found = [c for c in table if (c == name.lower() if name else c in _USUAL[kind])]
    if len(found) != 1:
        wanted = f"the column {name!r}" if name else f"the {kind}'s column"
        columns = ", ".join(repr(c[:30]) for c in table)
        raise ValueError(f"cannot tell {wanted} among {columns}. {_ASK}")
    return found[0]


def _check_labels(labels: dict[Any, Label]) -> bool:
    """Refuses labels that may not be classes. Says whether any is a word."""
    words = [row for row, value in labels.items() if isinstance(value, str)]
    *others, last = labels.values()
    if 0 < len(words) <= len(labels) / 10:
        raise ValueError(f"row {words[0]} has the label {labels[words[0]]!r}, but most are numbers")
    if -1 in labels.values() and 0 in labels.values():
        raise ValueError(
            "it has the labels 0 and -1, and -1 often marks a row with none. Blank those cells, or "
            "give that class another number"
        )
    if len(others) >= 10 and last not in others and len(set(others)) <= len(others) / 2:
        raise ValueError(f"its last row alone has the label {last!r}. Remove it if it is a total")
    return bool(words)


def _note(path: Path, message: str) -> None:
    print(f"{path}: {message}", file=sys.stderr)


def _clean(cell: str) -> Label:
    """One spelling for each label, which is "" for a missing one."""
    label = unicodedata.normalize("NFKC", cell).lower()
    with contextlib.suppress(ValueError):
        if (number := float(label)).is_integer() and abs(number) < 2**31:
            return int(number)
    return "" if _MISSING.fullmatch(label) else label
