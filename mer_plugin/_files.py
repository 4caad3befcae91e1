"""Write a file completely or not at all."""

from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    except OSError as error:
        temporary_path.unlink(missing_ok=True)
        raise OSError(
            f"Cannot write {path}: {error.strerror}. What was saved before is intact. "
            "Free some space or move the directory, and run again."
        ) from error
