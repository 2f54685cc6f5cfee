"""CSV files that are safe to open in a spreadsheet."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from dist_glue.utils.files import replace_atomically

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"\s*[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?\s*")


def escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
        return "'" + cell
    return cell


class CsvWriter:
    def __init__(self, stream: TextIO, delimiter: str = ",") -> None:
        self._writer = csv.writer(stream, delimiter=delimiter)
        self.escaped_cell_count = 0

    def write_rows(self, rows: Iterable[Sequence[object]]) -> None:
        for row in rows:
            row = [json.dumps(cell, ensure_ascii=False) if isinstance(cell, list) else cell for cell in row]
            cells = list(map(escape_formula, row))
            self.escaped_cell_count += sum(cell is not original for cell, original in zip(cells, row, strict=True))
            self._writer.writerow(cells)


@contextmanager
def create_csv_file(path: Path, header: Sequence[str], delimiter: str = ",") -> Iterator[CsvWriter]:
    """Yield a writer. `path` is replaced atomically when the block exits without an error."""
    with replace_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="") as stream:
        writer = CsvWriter(stream, delimiter)
        writer.write_rows([header])
        yield writer
