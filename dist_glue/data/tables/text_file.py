"""The text of a file, gzip-compressed or not, in bounded memory."""

import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from dist_glue.errors import UserError

MAX_CELL_CHARACTERS = 1_000_000
MAX_LINE_CHARACTERS = 8 * MAX_CELL_CHARACTERS  # allows for JSON's six-character escapes

SURROGATE = re.compile("[\ud800-\udfff]")  # an undecodable byte, or an unpaired UTF-16 surrogate
BYTE_ORDER_MARK = "\ufeff"
_GZIP_SIGNATURE = b"\x1f\x8b"


def build_length_error(location: str) -> UserError:
    return UserError(
        f"{location} is too long: the limit is {MAX_CELL_CHARACTERS:,} characters per cell and "
        f"{MAX_LINE_CHARACTERS:,} per line. Shorten it, or check for an unterminated quote"
    )


def _build_encoding_error(location: str, encoding: str | None) -> UserError:
    remedy = 'Save the file as UTF-8 ("CSV UTF-8" in a spreadsheet)'
    if encoding:
        remedy += ", or name its encoding with --encoding, such as cp1252 or utf-16"
    return UserError(f"{location} is not {(encoding or 'utf-8').upper()} text. {remedy}")


def read_signature(path: Path) -> bytes:
    """Return the first bytes of the file, which identify a binary format."""
    try:
        with path.open("rb") as stream:
            return stream.read(8)
    except OSError as error:
        raise UserError(f"can't read {path}: {error.strerror}") from None


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """Decode the file with universal newlines. Pass what is read to `check_decoded_text`.

    `encoding=None` is UTF-8 for a file to which --encoding does not apply.
    """
    open_file = gzip.open if read_signature(path).startswith(_GZIP_SIGNATURE) else open
    try:
        # The decoder's error has no line number, so invalid bytes become surrogates and are detected afterwards.
        with open_file(path, "rt", encoding=encoding or "utf-8", errors="surrogateescape") as stream:
            yield stream
    except UnicodeError:
        raise _build_encoding_error(str(path), encoding) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is a truncated or corrupt gzip file ({error}). Copy it again") from None
    except OSError as error:
        raise UserError(f"can't read {path}: {error.strerror}") from None


def check_decoded_text(text: str, path: Path, first_line_number: int, encoding: str | None) -> None:
    """Reject undecodable bytes, and the NUL characters that UTF-16 leaves in the first line if read as UTF-8."""
    if first_line_number == 1 and "\0" in text.partition("\n")[0]:
        raise _build_encoding_error(f"{path} line 1", encoding)
    if not text.isascii() and (match := SURROGATE.search(text)):
        line_number = first_line_number + text.count("\n", 0, match.start())
        raise _build_encoding_error(f"{path} line {line_number}", encoding)


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yield each line without a byte order mark, which concatenated files have on later lines too."""
    with open_text(path, encoding) as stream:
        for line_number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise build_length_error(f"{path} line {line_number}")
            if line_number == 1 or not line.isascii():
                check_decoded_text(line, path, line_number, encoding)
                line = line.removeprefix(BYTE_ORDER_MARK)
            yield line
