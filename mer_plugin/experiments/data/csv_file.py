"""Locate the table in a CSV file, and read its columns with pandas."""

import codecs
import csv
import re
import unicodedata
import warnings
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice, product
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd  # type: ignore[import-untyped, unused-ignore]

from mer_plugin.experiments.data.arrays import Array
from mer_plugin.experiments.data.numbers import find_decimal_mark
from mer_plugin.experiments.errors import InputError

_MAX_HEADER_LINE = 50  # A title and comments may precede the header.
_SAMPLE_LENGTH = 50_000  # the number of characters that decide the decimal mark
_ROW_HINT = "Close every quote, and quote the values that contain the delimiter."


def normalize_text(text: str) -> str:
    """Return `text` without differences in letter case, spacing and Unicode form."""
    return "_".join(unicodedata.normalize("NFKC", text).casefold().split())


class CsvFile:
    """The header is the first row that has both `column_names`, which determines the delimiter."""

    def __init__(self, path: Path, column_names: Iterable[str], decimal_mark: str | None) -> None:
        self.path, self.has_decimal_option = path, decimal_mark is not None
        with self._open() as file:
            lines = list(islice(file, 2 * _MAX_HEADER_LINE))
        for index, delimiter in product(range(_MAX_HEADER_LINE), ",;\t|"):
            reader = csv.reader(lines[index:], delimiter=delimiter, skipinitialspace=True)
            with suppress(csv.Error):  # At the wrong delimiter, a wide row is one oversized cell.
                self.header = [name.strip() for name in next(reader, [])]
                self.keys = list(map(normalize_text, self.header))
                if set(map(normalize_text, column_names)) <= set(self.keys):
                    self._header_line = index + reader.line_num
                    break
        else:
            raise InputError(
                f"{path} has no header with both {' and '.join(map(repr, column_names))}, "
                "separated by a comma, semicolon, tab or bar. Check the names, and save the file "
                f"as 'CSV UTF-8'. It starts with {''.join(lines).lstrip()[:200]!r}."
            )
        self.first_row: dict[int, str] = {}
        with suppress(csv.Error):  # pandas reports an unclosed quote.
            self.first_row = dict(enumerate(next(reader, [])))
        self.delimiter, body = delimiter, lines[self._header_line :]
        rows = csv.reader("".join(body)[:_SAMPLE_LENGTH].splitlines(), delimiter=delimiter)
        sample = np.array([normalize_text(cell) for row in rows for cell in row], object)
        self.known_mark = decimal_mark or find_decimal_mark(sample)
        self.decimal_mark = self.known_mark or "."
        # Spare columns receive the values of rows that are longer than the header.
        self._width = 2 + max([len(self.header), *(line.count(delimiter) for line in body)])

    def get_index(self, column_name: str) -> int:
        if normalize_text(column_name) not in self.keys:
            raise InputError(f"{self.path} has no column {column_name!r}. Check the name.")
        return self.keys.index(normalize_text(column_name))

    def read_columns(self, text_indices: Iterable[int]) -> list[Array]:
        """Return one array for each column, with NaN for empty cells. pandas infers other types."""
        try:
            with self._open() as file, warnings.catch_warnings(action="ignore"):
                list(islice(file, self._header_line))
                frame = pd.read_csv(
                    file,
                    sep=self.delimiter,
                    names=range(self._width),
                    index_col=False,
                    dtype=dict.fromkeys(text_indices, np.dtype(object)),
                    decimal=self.decimal_mark,
                    skipinitialspace=True,
                    skip_blank_lines=False,
                    keep_default_na=False,
                    na_values=[""],
                )
        except ValueError as error:
            # pandas counts lines from 1 and rows from 0, both from below the header.
            message = re.sub(
                r"(line|row) (\d+)",
                lambda match: f"line {self._header_line + int(match[2]) + (match[1] == 'row')}",
                str(error).strip(),
            )
            raise InputError(f"{self.path}: {message}. {_ROW_HINT}") from error
        if frame.empty:
            raise InputError(f"{self.path} has no rows below its header.")
        columns = [column.to_numpy() for _, column in frame.items()]
        # After an unclosed quote, one cell contains the delimiters of the following rows.
        row_pattern = rf"\n([^\n{self.delimiter}]*[{self.delimiter}]){{{len(self.header) - 1}}}"
        for index, cells in enumerate(columns):
            if index >= len(self.header):
                self.check_rows(match_cells(cells, r"\S"), f"the row is too long. {_ROW_HINT}")
            elif cells.dtype == object:
                self.check_rows(match_cells(cells, row_pattern), f"a quote is open. {_ROW_HINT}")
        return columns[: len(self.header)]

    def check_rows(self, is_invalid: Array, message: str) -> None:
        """Raise an error with the line number of the first invalid row, if there is one."""
        if is_invalid.any():
            with self._open() as file, suppress(csv.Error):
                body = islice(file, self._header_line, None)
                reader = csv.reader(body, delimiter=self.delimiter, skipinitialspace=True)
                list(islice(reader, int(is_invalid.argmax())))  # A row may span lines.
            line = self._header_line + reader.line_num + 1
            raise InputError(f"{self.path}, line {line}: {message}")

    def _open(self) -> TextIO:
        """Undecodable bytes become escape sequences, so that different names stay different."""
        with self.path.open("rb") as file:
            encoding = "utf-16" if file.read(2) == codecs.BOM_UTF16_LE else "utf-8-sig"
        return self.path.open(encoding=encoding, errors="backslashreplace")


def match_cells(cells: Array, pattern: str) -> Array:
    """Return a mask of the cells that contain `pattern`, testing each distinct value once."""
    codes, values = pd.factorize(cells)
    search = re.compile(pattern).search
    is_match = np.array([*(bool(search(str(value))) for value in values), False])
    return np.asarray(is_match[codes])  # An empty cell has the code -1.
