"""Read named arrays from an .npz, without unpickling anything."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mer_plugin.experiments.errors import InputError

Array = np.typing.NDArray[Any]
READ_ERRORS = (
    OSError,
    ValueError,
    EOFError,
    SyntaxError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_arrays(path: Path, names: Sequence[str], hint: str) -> dict[str, Array]:
    """Return those of the arrays `names` that exist, in any letter case. `hint` ends an error."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            return {name.lower(): arrays[name] for name in arrays if name.lower() in names}
    except READ_ERRORS as error:
        raise InputError(f"{path} is not a readable .npz ({error}). {hint}") from error
