"""CSV and TSV files with a text and a label on each row."""

import collections
import contextlib
import csv
import io
import re
import sys
import unicodedata
from pathlib import Path
from typing import Any

from examples.data.dataset import read_text_bytes

Label = int | str
Rows = dict[int, list[str]]  # The cells of each row, by the line where it starts.

_LABEL_NAMES = ("label", "labels", "class", "category", "target", "sentiment")
_TEXT_NAMES = ("text", "sentence", "review", "content", "question")
_MISSING = re.compile(r"nan|#?n/a|null|#[a-z/0]+[!?]")  # As pandas and spreadsheets write it.
_SAMPLE = 2**16  # Characters that the separator is judged by.


def read_pairs(path: Path) -> list[tuple[str, Label]]:
    """Each row's text and label. Rows that lack either are left out, with a note.

    The labels are all integers, or else all lower-case strings.
    """
    rows = _parse(_decode(read_text_bytes(path)))
    header = next((line for line, row in list(rows.items())[:10] if _named_columns(row)), None)
    if header:
        width, (text, label) = len(rows[header]), _named_columns(rows[header])
        rows = {line: row for line, row in rows.items() if line > header and row != rows[header]}
    else:
        width = 2
    for line, row in rows.items():
        if len(row) > width:
            raise ValueError(
                f"line {line} has {len(row)} cells, not {width}. Quote any text that holds the "
                "separator, and if there are other columns, head the two `text` and `label`"
            )
        row += [""] * (width - len(row))
    if not header:
        text, label = _guess_columns(rows)
        if header := _guess_header(rows, label):
            _note(path, f"took line {header} for a header")
            rows = {line: row for line, row in rows.items() if line > header}
    cleaned = {line: _clean(row[label]) for line, row in rows.items() if row[text]}
    labels = {line: value for line, value in cleaned.items() if value != ""}
    if not labels:
        raise ValueError("no row has both a text and a label")
    if blank := rows.keys() - labels.keys():
        _note(
            path, f"left out {len(blank)} row(s) with no text or no label, from line {min(blank)}"
        )
    words = [line for line, value in labels.items() if isinstance(value, str)]
    if 0 < len(words) <= len(labels) / 10:
        raise ValueError(
            f"line {words[0]} has the label {rows[words[0]][label]!r}, but most are whole numbers"
        )
    return [(rows[line][text], str(value) if words else value) for line, value in labels.items()]


def _note(path: Path, message: str) -> None:
    print(f"{path}: {message}", file=sys.stderr)


def _clean(cell: str) -> Label:
    """One spelling for each label, which is "" for a missing one."""
    label = unicodedata.normalize("NFKC", cell).lower()
    with contextlib.suppress(ValueError):
        if (number := float(label)).is_integer() and abs(number) < 2**31:
            return int(number)
    return "" if _MISSING.fullmatch(label) else label


def _decode(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8. Save the file as UTF-8") from None


def _parse(contents: str) -> Rows:
    """Splits by the first of tab and semicolon that nearly every row has, or else by commas."""
    lines = re.sub(r'"[^"\t]*"', "", contents[:_SAMPLE]).split("\n")
    filled = [line for line in lines if line.strip()]
    shares = {c: sum(c in line for line in filled) / max(len(filled), 1) for c in "\t;,"}
    separator = next(c for c in shares if shares[c] >= 0.8 * max(shares.values()))
    if separator != "\t":
        return _split(contents, delimiter=separator)
    # Spreadsheets quote a TSV file's cells, but in most published ones a quote is just text.
    try:
        rows = _split(contents, delimiter="\t")
        if not any("\t" in cell and "\n" in cell for row in rows.values() for cell in row):
            return rows
    except ValueError:
        pass
    return _split(contents, delimiter="\t", quoting=csv.QUOTE_NONE)


def _split(contents: str, **dialect: Any) -> Rows:
    """The rows that are not empty, without spaces round their cells or empty cells at the end."""
    reader = csv.reader(io.StringIO(contents), strict=True, skipinitialspace=True, **dialect)
    rows, line = {}, 1
    try:
        for cells in reader:
            row = [cell.strip() for cell in cells]
            while row and not row[-1]:
                row.pop()
            if row:
                rows[line] = row
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line} has a stray quote or an overlong cell ({error})") from None
    return rows


def _named_columns(row: list[str]) -> tuple[int, ...]:
    """The places of the text and the label, if this row is a header that names both."""
    cells = [cell.lower() for cell in row]
    found = [[cells.index(n) for n in names if n in cells] for names in (_TEXT_NAMES, _LABEL_NAMES)]
    return tuple(places[0] for places in found) if all(found) else ()


def _guess_columns(rows: Rows) -> tuple[int, int]:
    """Of two columns, the labels have fewer distinct values, or else are the shorter."""

    def variety(column: int) -> tuple[int, int]:
        cells = [row[column] for row in rows.values()]
        return len(set(cells)), sum(map(len, cells))

    return (0, 1) if variety(0) > variety(1) else (1, 0)


def _guess_header(rows: Rows, label: int) -> int | None:
    """The first full row is a header if it has a word for a label that no other row has."""
    counts = collections.Counter(_clean(row[label]) for row in rows.values())
    for line, row in rows.items():
        if all(row):
            name = _clean(row[label])
            return line if name and isinstance(name, str) and counts[name] == 1 else None
    return None
