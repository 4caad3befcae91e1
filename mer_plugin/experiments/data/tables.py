"""Read tasks from a CSV file with a task column and a target column."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd  # type: ignore[import-untyped, unused-ignore]
import torch
from torch import Tensor

from mer_plugin.experiments.data.arrays import Array
from mer_plugin.experiments.data.csv_file import CsvFile, match_cells, normalize_text
from mer_plugin.experiments.data.numbers import may_be_thousands, parse_numbers
from mer_plugin.experiments.errors import InputError

_MAX_CATEGORY_COUNT = 100  # A text column with more values holds identifiers, dates or prose.
_MISSING_LABEL = r"^(|#?n/?a|nan|null|\?)$"
_MISSING_NUMBER = rf"{_MISSING_LABEL}|^(none|[-.\u2013\u2014]+)$"
_NUMBER_WITH_UNIT = r"^\W{0,2}\d[\d.,_'\u2019]*(e[-+]?\d+)?\D{0,6}$"  # such as 1.5, $12 or 3 kg
_logger = logging.getLogger(__name__)


def read_tasks(
    path: Path,
    task_column: str,
    target: str,
    ignore: Sequence[str] = (),
    problem_type: str | None = None,
    decimal_mark: str | None = None,
) -> tuple[dict[str, Tensor], list[str]]:
    """Return each task's rows in float64, and the class names, which are empty in regression.

    The last column is the target or the class index. Missing inputs are NaN.
    """
    file = CsvFile(path, (task_column, target), decimal_mark)
    reader = _Reader(file, task_column, target, ignore)
    targets, class_names = reader.read_targets(problem_type)
    has_target = ~np.isnan(targets)
    has_task = reader.texts[reader.task_index] != ""
    file.check_rows(has_target & ~has_task, f"{task_column!r} is empty. Name the task.")
    if skipped_count := (has_task & ~has_target).sum():
        _logger.info(f"Left out {skipped_count} rows without a value in {target!r}.")
    codes, task_names = reader.encode_labels(reader.task_index, has_target, sort=False)
    order = np.flatnonzero(has_target)[codes[has_target].argsort(kind="stable")]
    inputs = {file.header[i]: reader.read_input(i) for i in reader.input_indices}
    if names := [name for name, values in inputs.items() if (np.isnan(values) & has_target).any()]:
        _logger.info(f"Missing values get the training median in {_format_names(names)}.")
    columns = np.vstack([*inputs.values(), targets], dtype=float)
    for values in columns:  # in place, to avoid another copy of a large table
        values[: len(order)] = values[order]
    rows = torch.from_numpy(columns).T[: len(order)]
    row_counts = np.bincount(codes[has_target].astype(int)).tolist()
    return dict(zip(task_names, rows.split_with_sizes(row_counts), strict=True)), class_names


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" * (len(names) > 5))


class _Reader:
    """Converts a file's columns to numbers. Every array has one entry for each row of the file."""

    def __init__(self, file: CsvFile, task: str, target: str, ignore: Sequence[str]) -> None:
        self.file = file
        for key, count in Counter(filter(None, file.keys)).most_common(1):
            if count > 1:
                raise InputError(f"{file.path} has two columns named {key!r}. Rename one.")
        indices = [file.get_index(name) for name in (task, target, *dict.fromkeys(ignore))]
        if len(set(indices)) < len(indices):
            raise InputError("--task-column, --target and --ignore must name different columns.")
        self.task_index, self.target_index, *ignored_indices = indices
        # A column without a name is a saved row index, or empty.
        self.input_indices = [i for i, key in enumerate(file.keys) if key and i not in indices]
        if not self.input_indices:
            raise InputError(f"{file.path} has no input column besides {task!r} and {target!r}.")
        self.columns = file.read_columns([self.task_index, *ignored_indices])
        # The columns that pandas did not parse, or may have misread, are read again as text.
        text_indices = [self.task_index]
        for index in (*self.input_indices, self.target_index):
            values = self.columns[index]
            if values.dtype.kind == "f":
                message = f"{file.header[index]!r} is infinite. Replace the value."
                file.check_rows(np.isinf(values), message)
                if may_be_thousands(values, file.first_row.get(index, "")):
                    text_indices.append(index)
            elif values.dtype.kind not in "iu":
                text_indices.append(index)
        if len(text_indices) > 1:
            self.columns = file.read_columns([*text_indices, *ignored_indices])
        self.texts = {index: self._normalize_column(index) for index in text_indices}
        if self.target_index in self.texts:
            is_header = np.all([self.texts[i] == file.keys[i] for i in indices[:2]], axis=0)
            for texts in self.texts.values():
                texts[is_header] = ""

    def read_targets(self, problem_type: str | None) -> tuple[Array, list[str]]:
        index = self.target_index
        if problem_type == "classification":
            self.texts.setdefault(index, self._normalize_column(index))
            return self.encode_labels(index, ~match_cells(self.texts[index], _MISSING_LABEL))
        if problem_type or self._is_numeric(index):
            targets = self._read_numbers(index)
            values = targets[~np.isnan(targets)]
            # A class needs a support row and a query row, so mostly unique values are no labels.
            if problem_type or (values % 1).any() or 2 * len(np.unique(values)) > len(values):
                return targets, []
        raise InputError(
            f"The target {self.file.header[index]!r} holds integers or text, which may be class "
            "labels. Pass --problem-type classification or --problem-type regression."
        )

    def read_input(self, index: int) -> Array:
        """Return the numbers in a column, or one row of indicators for each of its categories."""
        if self._is_numeric(index):
            return self._read_numbers(index)
        name = self.file.header[index]
        codes, names = self.encode_labels(index, ~match_cells(self.texts[index], _MISSING_LABEL))
        if len(names) > min(_MAX_CATEGORY_COUNT, len(codes) / 2):
            raise InputError(
                f"Column {name!r} in {self.file.path} has too many values to be categories: "
                f"{_format_names(names)}. Leave it out with --ignore, or convert it to numbers."
            )
        _logger.info(f"Column {name!r} is read as the categories {_format_names(names)}.")
        categories = [[1]] if len(names) == 2 else np.arange(len(names))[:, None]
        return np.where(np.isnan(codes), np.nan, codes == categories)

    def encode_labels(self, index: int, mask: Array, sort: bool = True) -> tuple[Array, list[str]]:
        """Return each row's label index, which is NaN outside `mask`, and the labels."""
        codes, _ = pd.factorize(np.where(mask, self.texts[index], np.nan), sort=sort)
        spellings = pd.Series(self.columns[index][mask], codes[mask]).drop_duplicates()
        spellings = spellings.astype(str).str.strip().drop_duplicates().sort_index(kind="stable")
        for code in spellings.index[spellings.index.duplicated()][:1]:
            _logger.info(
                f"In {self.file.header[index]!r}, names that differ in case or spacing are merged, "
                f"such as {_format_names(list(spellings[code]))}."
            )
        return np.where(mask, codes, np.nan), list(spellings[~spellings.index.duplicated()])

    def _normalize_column(self, index: int) -> Array:
        codes, values = pd.factorize(self.columns[index])
        texts = np.array([*(normalize_text(str(value)) for value in values), ""], object)
        return np.asarray(texts[codes])  # An empty cell has the code -1.

    def _is_numeric(self, index: int) -> bool:
        """Return whether most values are numbers. Any other value is then an error."""
        if index not in self.texts:
            return True
        texts = self.texts[index][~match_cells(self.texts[index], _MISSING_NUMBER)]
        return bool(2 * match_cells(texts, _NUMBER_WITH_UNIT).sum() >= len(texts))

    def _read_numbers(self, index: int) -> Array:
        if index not in self.texts:
            return self.columns[index]
        file, texts, cells = self.file, self.texts[index], self.columns[index]
        values = parse_numbers(texts, file.decimal_mark)
        is_invalid = ~np.isfinite(values) & ~match_cells(texts, _MISSING_NUMBER)
        file.check_rows(
            is_invalid,
            f"{cells[is_invalid.argmax()]!r} in column {file.header[index]!r} is not a number like "
            f"1234{file.decimal_mark}5. Correct it, set --decimal, or --ignore the column.",
        )
        alternatives = parse_numbers(texts, ".,".replace(file.decimal_mark, ""))
        if not file.has_decimal_option and (np.isnan(alternatives) == np.isnan(values)).all():
            is_ambiguous = np.abs(values - alternatives) > 0
            example = cells[is_ambiguous.argmax()]
            is_decimal = file.decimal_mark in str(example)
            is_mark_known = file.known_mark or (is_decimal and file.delimiter == ",")
            # Beside 987, 1.234 may be a thousand even if other columns have decimal points.
            if not is_mark_known or (is_decimal and (values == alternatives).any()):
                file.check_rows(
                    is_ambiguous,
                    f"{example!r} in column {file.header[index]!r} may have a decimal mark or "
                    "group thousands. Name the file's decimal mark: --decimal . or --decimal ,",
                )
        return values
