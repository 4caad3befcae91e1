"""Parse numbers with a decimal point or comma, and optionally with grouped thousands."""

import re

import numpy as np
import pandas as pd  # type: ignore[import-untyped, unused-ignore]

from mer_plugin.experiments.data.arrays import Array


def parse_numbers(texts: Array, decimal_mark: str) -> Array:
    """Parse normalized `texts`. The result is NaN where a text is no number with this mark."""
    group_marks = ".,_'\u2019".replace(decimal_mark, "")
    pattern = re.compile(
        rf"[-+\u2212]?(?=\{decimal_mark}?\d)([1-9]\d{{0,2}}([{group_marks}]\d{{3}})+|\d*)"
        rf"(\{decimal_mark}\d*)?(e[-+]?\d+)?"
    )
    translation = str.maketrans(f"{decimal_mark}\u2212", ".-", group_marks)
    codes, values = pd.factorize(texts)
    numbers = [float(v.translate(translation)) if pattern.fullmatch(v) else np.nan for v in values]
    return np.asarray(np.take(numbers, codes))


def find_decimal_mark(texts: Array) -> str | None:
    """Return the mark with which more of `texts` are numbers. `1,5` decides, `1,234` does not."""
    point_count, comma_count = (np.isfinite(parse_numbers(texts, mark)).sum() for mark in ".,")
    return None if point_count == comma_count else ".,"[int(comma_count > point_count)]


def may_be_thousands(values: Array, first_text: str) -> bool:
    """Return whether each of these floats could have been written like 987 or like 1.234."""
    if re.fullmatch(r"\d+[.,]\d\d?", first_text):
        return False
    thousandths = 1000 * np.abs(values[np.isfinite(values) & (values != 0)])
    is_integer = np.abs(thousandths - thousandths.round()) < 1e-6
    return bool((is_integer & (thousandths >= 1e3) & (thousandths < 1e6)).all())
