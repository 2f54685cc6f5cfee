"""The delimiter and quote character of delimited text.

DuckDB's sniffer proposes them, and the `csv` module parses: unlike DuckDB's reader it reports line numbers and blank
lines, and reads from a decoded stream.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING
from uuid import uuid4

from dist_glue.data.tables.text_file import MAX_CELL_CHARACTERS
from dist_glue.errors import UserError

if TYPE_CHECKING:
    from _csv import Reader

DELIMITERS = "\t;|,"  # in order of precedence: the comma is the most frequent inside a text
NO_DELIMITER = "\ud800"  # occurs in no decoded text, so each row is one cell
_SINGLE_QUOTED_CELL = re.compile(r"'(?:[^']++|'')*+'")
_DUCKDB_CONFIG = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "temp_directory": "",  # disables spilling to disk
    "threads": 1,
}
# skip=0, because the sniffer would otherwise skip leading rows that don't fit the later ones.
_SNIFF_QUERY = (
    "SELECT Delimiter, Quote FROM sniff_csv($path, all_varchar=true, header=true, comment='', skip=0, "
    "ignore_errors=true{delimiter_option})"
)


def count_used_cells(cells: list[str]) -> int:
    """Return the number of cells up to the last one that is not blank."""
    cell_count = len(cells)
    while cell_count and not cells[cell_count - 1].strip():
        cell_count -= 1
    return cell_count


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quote: str | None = '"'  # None: quotes are literal

    def create_reader(self, lines: Iterable[str], strict: bool = True) -> "Reader":
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
        skips_spaces = not self.delimiter.isspace()
        return csv.reader(
            lines, delimiter=self.delimiter, quotechar=self.quote, skipinitialspace=skips_spaces, strict=strict
        )

    def parse_sample(self, lines: list[str], strict: bool = False) -> Iterator[list[str]]:
        """Yield the rows that are not blank, up to the first error. Reading the file reports that error."""
        with suppress(csv.Error):
            yield from filter(count_used_cells, self.create_reader(lines, strict))

    def is_rectangular(self, lines: list[str]) -> bool:
        """Whether the sample parses to rows of one length. Its last tenth may be part of a truncated cell."""
        rows = list(self.parse_sample(lines, strict=True))
        parsed_line_count = sum(1 + "".join(row).count("\n") for row in rows)
        line_count = sum(bool(line.strip(f' \n"{self.delimiter}')) for line in lines)
        return len(set(map(len, rows))) == 1 and parsed_line_count >= 0.9 * line_count


def _sniff_dialect(lines: list[str], delimiter: str | None) -> Dialect | None:
    """Return DuckDB's proposal. DuckDB reads the sample from memory, and never receives the user's path."""
    try:
        import duckdb
        from fsspec.implementations.memory import MemoryFileSystem
    except ModuleNotFoundError as error:
        raise UserError(f"this file needs the {error.name} package. Install it, or convert to Parquet") from None

    filesystem, path = MemoryFileSystem(), f"memory://{uuid4().hex}"
    query = _SNIFF_QUERY.format(delimiter_option=", delim=$delimiter" if delimiter else "")
    parameters = {"path": path} | ({"delimiter": delimiter} if delimiter else {})
    filesystem.pipe(path, "".join(lines).encode())
    try:
        with duckdb.connect(config=_DUCKDB_CONFIG) as connection:  # type: ignore[arg-type]
            connection.register_filesystem(filesystem)
            [(delimiter, quote)] = connection.execute(query, parameters).fetchall()
    except duckdb.Error:  # no dialect fits
        return None
    finally:
        filesystem.rm(path)
    return Dialect(str(delimiter), "'" if quote == "'" else '"')


def _has_single_quoted_cells(rows: list[list[str]]) -> bool:
    """Whether apostrophes occur only around cells, either in every row or with a doubled one inside."""
    cells = [cell for row in rows for cell in row if "'" in cell]
    is_in_every_row = all("'" in "".join(row) for row in rows)
    has_doubled_quote = any("''" in cell[1:-1] for cell in cells)
    return (is_in_every_row or has_doubled_quote) and all(map(_SINGLE_QUOTED_CELL.fullmatch, cells))


def detect_dialect(lines: list[str], delimiter: str | None) -> Dialect:
    """Return the dialect of a sample whose first row has a cell for each column.

    Double quotes take precedence if the sample is valid with them. The sniffer would parse the apostrophes of `'Tis`
    and `boys'` as quotes around the rows between them, and prefers the delimiter that yields the most columns.
    """
    first_rows = {character: next(Dialect(character).parse_sample(lines), []) for character in DELIMITERS}
    candidates = [delimiter] if delimiter else [character for character, row in first_rows.items() if len(row) > 1]
    if not candidates:
        return Dialect(NO_DELIMITER)
    for dialect in map(Dialect, candidates):
        if dialect.is_rectangular(lines) or (dialect.delimiter == "\t" and Dialect("\t", None).is_rectangular(lines)):
            is_single_quoted = _has_single_quoted_cells(list(Dialect(dialect.delimiter, None).parse_sample(lines)))
            return Dialect(dialect.delimiter, "'") if is_single_quoted else dialect
    proposal = _sniff_dialect(lines, candidates[0] if len(candidates) == 1 else None)
    if proposal is None or proposal.delimiter not in candidates:
        return Dialect(candidates[0])
    return proposal if proposal.is_rectangular(lines) else Dialect(proposal.delimiter)
