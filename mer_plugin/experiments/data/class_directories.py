"""Form classes from file paths: a class is a directory of images, less any train/ or val/ in it."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from PIL import Image

from mer_plugin.experiments.errors import InputError

_SPLIT = re.compile(
    r"(?<![a-z])(train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval(uation)?|support|query)(set)?"
    r"(?![a-z])",
    re.IGNORECASE,
)
_HINT = (
    "Give each class a directory without subdirectories, below any training or test directory, "
    "as in cat/1.png or train/cat/1.png."
)
_logger = logging.getLogger(__name__)


def list_files(root: Path) -> Iterator[str]:
    """Yield paths relative to `root`. A link is followed only to a directory that is new."""
    root, visited = root.resolve(), set()
    for directory, subdirectories, names in os.walk(root, followlinks=True):
        path, target = Path(directory), Path(directory).resolve()
        is_alias = target != path and target.is_relative_to(root)
        is_ancestor = target in (*root.parents, *path.parent.resolve().parents)
        if is_alias or is_ancestor or target in visited:
            subdirectories.clear()
        else:
            visited.add(target)
            subdirectories.sort()
            yield from ((path / name).relative_to(root).as_posix() for name in names)


def group_files(
    source: Path, names: Iterable[str], repeated_names: str | None
) -> dict[str, list[str]]:
    """Return each class's image files. `repeated_names` is the value of --repeated-names."""
    formats = Image.registered_extensions().items()
    suffixes = {
        s for s, f in formats if f in Image.OPEN and Image.MIME.get(f, "").startswith("image")
    }
    files: dict[PurePosixPath, list[str]] = defaultdict(list)
    skipped_names: list[str] = []
    for name in sorted(names):
        path = PurePosixPath(name.replace("\\", "/"))
        if not name.endswith("/") and not re.search(r"(^|/)(\.|__MACOSX/)", str(path)):
            (files[path.parent] if path.suffix.lower() in suffixes else skipped_names).append(name)

    # Beside a directory that is not a split, a directory named "train" is a class.
    directories = {directory for path in files for directory in (path, *path.parents)}
    class_parents = {d.parent for d in directories if d.name and not _SPLIT.search(d.name)}
    class_paths = {}
    for directory in files:
        parts = [part for part in directory.parent.parts if not _SPLIT.search(part)]
        name = directory.name if directory.parent in class_parents else ""
        class_paths[directory] = PurePosixPath(*parts, name)
    all_paths = class_paths.values()
    ancestors = {parent for path in all_paths for parent in path.parents}
    has_case_variants = len({str(directory).casefold() for directory in files}) < len(files)
    classes = defaultdict(list)
    for directory, path in class_paths.items():
        if path.name and path not in ancestors and directory.parent in class_parents:
            classes[str(path) if has_case_variants else str(path).casefold()].append(directory)
        elif len(files[directory]) > 1 and any(not p.is_relative_to(path) for p in all_paths):
            example_name = files[directory][0]
            raise InputError(f"{example_name} in {source} is not in a class directory. {_HINT}")
        else:  # a preview, or unlabelled images beside all classes
            skipped_names += files[directory]
    if not classes:
        raise InputError(f"{source} has no directories of images. {_HINT}")
    groups = list(classes.values())
    if repeated_names == "different":
        groups = [[directory] for group in groups for directory in group]
    _check_repeated_names(source, groups, repeated_names)
    example = max(groups, key=len)
    _logger.info(
        f"{len(groups)} classes, one for each directory of images. For example, one class is "
        f"{' and '.join(map(str, example))}, with {sum(len(files[d]) for d in example)} images."
    )
    if skipped_names:
        _logger.info(f"Left out {len(skipped_names)} other files, such as {skipped_names[0]}.")
    return {str(group[0]): [name for d in group for name in files[d]] for group in groups}


def _check_repeated_names(
    source: Path, groups: list[list[PurePosixPath]], repeated_names: str | None
) -> None:
    """Raise an error where equal directory names may or may not be one class."""
    siblings = defaultdict(set)
    for group in groups:
        for directory in group:
            siblings[directory.parent].add(directory.name)
    # Names that only count, such as Omniglot's character01, do not identify a class.
    is_numbered = {
        p: len({re.sub(r"\d+", "", n) for n in names}) == 1 for p, names in siblings.items()
    }
    first_directories: dict[str, PurePosixPath] = {}
    for directory, *others in groups:
        has_equal_splits = all(siblings[d.parent] == siblings[directory.parent] for d in others)
        if not is_numbered[directory.parent]:
            first = first_directories.setdefault(directory.name, directory)
            if first != directory and repeated_names != "different":
                raise InputError(
                    f"{first} and {directory} in {source} have the same name. If they are one "
                    "class, merge them. If not, pass --repeated-names different."
                )
        elif others and not repeated_names and (directory.name.isdigit() or not has_equal_splits):
            raise InputError(
                f"{directory} and {others[0]} in {source} may be one class, or the numbers may "
                "restart in each split. Pass --repeated-names same or --repeated-names different."
            )
