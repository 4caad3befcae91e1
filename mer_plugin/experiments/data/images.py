"""Read classes of images from a directory, a .zip or an .npz, as uint8 `[N, 28, 28, channels]`."""

import logging
import os
import zipfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pooch
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from mer_plugin.experiments.data.arrays import READ_ERRORS, Array, read_arrays
from mer_plugin.experiments.data.class_directories import group_files, list_files
from mer_plugin.experiments.data.pixels import IMAGE_SIZE, convert_to_uint8, decode_image
from mer_plugin.experiments.errors import InputError

OMNIGLOT_URL = "https://raw.githubusercontent.com/brendenlake/omniglot/master/python"
OMNIGLOT_ARCHIVES = {
    "images_background.zip": "md5:68d2efa1b9178cc56df9314c21c6e718",
    "images_evaluation.zip": "md5:6b91aef0f799c5bb55b94e3f2daec811",
}
_NPZ_HINT = (
    "Save a numeric array 'images' of shape [N, height, width] with 'labels' of shape [N], or of "
    "shape [classes, images, height, width]. A last axis of 1 or 3 channels is optional."
)
_logger = logging.getLogger(__name__)

Classes = dict[str, Tensor]
CountCheck = Callable[[dict[str, int]], object]


def read_classes(
    source: str, check_counts: CountCheck = len, repeated_names: str | None = None
) -> Classes:
    """Read a path or "omniglot". `check_counts` gets each class's size before any is decoded."""
    path = Path(source).expanduser()
    if not path.exists() and source.lower() != "omniglot":
        raise InputError(f"{path} does not exist. Give a directory, a .zip, an .npz or 'omniglot'.")
    if path.suffix.lower() == ".npz":
        classes = _read_npz(path, check_counts)
    else:
        with ExitStack() as stack:
            paths = [path] if path.exists() else _download_omniglot()
            readers = {name: read for p in paths for name, read in _open_files(p, stack).items()}
            files = group_files(path, readers, repeated_names)
            check_counts({name: len(names) for name, names in files.items()})
            images = _decode_files(path, {name: readers[name] for name in chain(*files.values())})
        classes = {
            name: torch.from_numpy(np.stack(np.broadcast_arrays(*map(images.get, names))))
            for name, names in files.items()
        }
    _check_contrast(source, classes)
    # One channel unless there is colour, and a dark background, which matches zero padding.
    if any(x.shape[-1] > 1 and (x != x[..., :1]).any() for x in classes.values()):
        return {name: x.expand(-1, -1, -1, 3) for name, x in classes.items()}
    is_light = torch.cat([x[0, ..., 0] for x in classes.values()]).median() > 127
    return {name: 255 - x[..., :1] if is_light else x[..., :1] for name, x in classes.items()}


def _download_omniglot() -> list[Path]:
    """Cached after the first call. MER_PLUGIN_OMNIGLOT_URL names a mirror, which is not checked."""
    mirror, cache = os.environ.get("MER_PLUGIN_OMNIGLOT_URL"), pooch.os_cache("mer-plugin")
    paths = []
    for name, checksum in OMNIGLOT_ARCHIVES.items():
        url = f"{(mirror or OMNIGLOT_URL).rstrip('/')}/{name}"
        try:
            path = pooch.retrieve(url, None if mirror else checksum, path=cache, progressbar=True)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot download {url}: {error}. Pass a copy to --data.") from error
        paths.append(Path(path))
    return paths


def _open_files(path: Path, stack: ExitStack) -> dict[str, Callable[[], bytes]]:
    if path.is_dir():
        return {name: (path / name).read_bytes for name in list_files(path)}
    try:
        archive = stack.enter_context(zipfile.ZipFile(path))
    except READ_ERRORS as error:
        raise InputError(
            f"{path} is not a readable zip ({error}). Give a directory, a .zip or an .npz, or a "
            "table with --task-column and --target."
        ) from error
    return {name: partial(archive.read, name) for name in archive.namelist()}


def _decode_files(source: Path, readers: dict[str, Callable[[], bytes]]) -> dict[str, Array]:
    images_by_dtype: dict[object, dict[str, Array]] = defaultdict(dict)
    for name, read in readers.items():
        try:
            image = decode_image(read())
        except (*READ_ERRORS, Image.DecompressionBombError) as error:
            raise InputError(f"{source / name} is not a readable image. Replace it.") from error
        images_by_dtype[image.dtype][name] = image
    return {
        k: v for images in images_by_dtype.values() for k, v in convert_to_uint8(images).items()
    }


def _read_npz(path: Path, check_counts: CountCheck) -> Classes:
    label_keys = "labels", "label", "targets", "y"
    arrays = read_arrays(path, ["images", "x", *label_keys], _NPZ_HINT)
    if (images := arrays.get("images", arrays.get("x"))) is None:
        raise InputError(f"{path} has no array 'images'. {_NPZ_HINT}")
    layout = f"{images.dtype} images of shape {images.shape}"
    labels = next((arrays[key].squeeze() for key in label_keys if key in arrays), np.empty(0))
    # Labels that never repeat are the names of the classes along the first axis.
    is_flat = labels.shape == images.shape[:1] and len(np.unique(labels)) < labels.size
    if not is_flat and images.ndim > 2:
        labels = np.arange(len(images)).repeat(images.shape[1])
        images = images.reshape(len(labels), *images.shape[2:])
    if images.ndim == 4 and images.shape[1] in (1, 3):
        images = np.moveaxis(images, 1, -1)
    images = images[..., None] if images.ndim == 3 else images
    # A side of 4 or fewer pixels is an axis of channels.
    is_valid = images.ndim == 4 and images.shape[-1] in (1, 3) and min(images.shape[1:3]) > 4
    if not is_valid or images.dtype.kind not in "buif" or not images.size:
        raise InputError(f"{path} holds {layout}. {_NPZ_HINT}")
    names, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    _logger.info(
        f"{len(names)} classes, one for each {'label' if is_flat else 'index of the first axis'}. "
        f"For example, class {names[0]} has {counts[0]} images of shape {images.shape[1:]}."
    )
    check_counts(dict(zip(map(str, names), counts.tolist(), strict=True)))
    pixels = torch.from_numpy(*convert_to_uint8({str(path): images}).values())
    if pixels.shape[1:3] != IMAGE_SIZE:
        pixels = F.interpolate(pixels.movedim(-1, 1), IMAGE_SIZE, mode="bilinear", antialias=True)
        pixels = pixels.movedim(1, -1)
    pixels = pixels[codes.argsort(kind="stable")] if is_flat else pixels
    return dict(zip(map(str, names), pixels.split(counts.tolist()), strict=True))


def _check_contrast(source: str, classes: Classes) -> None:
    """In a format of more than 8 bits, one outlier can scale all other images to a single grey."""
    blank = {name: int(x.max()) for name, x in classes.items() if x.max() - x.min() < 2}
    if len(blank) > len(classes) / 2 and len(set(blank.values())) < 3:
        raise InputError(
            f"Most classes in {source} read as blank, {min(blank)} among them. Remove outlying "
            "pixels, or save the images with 8 bits and visible contrast."
        )
