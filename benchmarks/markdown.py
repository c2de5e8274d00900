"""Tables of figures, ready for the docs."""

import math
from collections.abc import Mapping


def table(corner: str, rows: Mapping[str, Mapping[str, float | str]]) -> str:
    """A Markdown table with three significant digits. An infinite figure marks a failed run."""

    def cell(value: float | str) -> str:
        if isinstance(value, str):
            return value
        return f"{value:#.3g}".rstrip(".") if math.isfinite(value) else "failed"

    columns = list({column: None for row in rows.values() for column in row})
    lines = [
        [corner, *(column.strip("()") for column in columns)],
        ["---", *["---:"] * len(columns)],
        *([name, *(cell(row.get(column, "")) for column in columns)] for name, row in rows.items()),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
