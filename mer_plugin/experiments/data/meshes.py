"""Read the CAD meshes of Pascal3D+, and render them at given azimuths."""

import math
from pathlib import Path

import numpy as np
import torch
from scipy.io import loadmat
from scipy.io.matlab import MatReadError
from torch import Generator, Tensor
from torch.nn import functional as F

from mer_plugin.experiments.data.arrays import READ_ERRORS
from mer_plugin.experiments.errors import InputError

HINT = "Pass the CAD directory of Pascal3D+ (aeroplane.mat, bicycle.mat, ...) with --data."
IMAGE_SIZE = 32
_SYMMETRIC_CATEGORIES = ("bottle", "train")  # Yin et al. 2020 skip them: the azimuth is ambiguous.
_ELEVATION = math.radians(30)  # The camera sees the top and the sides of an object.
_POINTS_PER_PIXEL = 5  # A surface then leaves exp(-5), or 0.7%, of its pixels uncovered.
_AMBIENT_LIGHT, _DIFFUSE_LIGHT = 0.2, 0.75  # A shade is then above the background, and below 1.
_MAX_POINT_COUNT = 100_000  # Bounds the time and memory for a mesh with many interior faces.


def read_meshes(directory: Path) -> list[Tensor]:
    """Return each mesh of each `CATEGORY.mat` file as `[triangles, 3 corners, xyz]`."""
    paths = [p for p in sorted(directory.glob("[!.]*.mat")) if p.stem not in _SYMMETRIC_CATEGORIES]
    if not paths:
        raise InputError(f"{directory} is not a directory with .mat files of meshes. {HINT}")
    meshes = []
    for path in paths:
        try:
            for record in loadmat(path)[path.stem].flat:
                vertices = torch.from_numpy(record["vertices"].astype(np.float32))
                faces = torch.from_numpy(record["faces"].astype(np.int64)) - 1
                if vertices.shape[1:] != (3,) or faces.shape[1:] != (3,) or (faces < 0).any():
                    raise ValueError("expected 3 columns in each, and face indices from 1")
                meshes.append(vertices[faces])
                if not 0 < _compute_area_vectors(meshes[-1]).norm() < math.inf:
                    raise ValueError("a mesh's surface area is zero or not finite")
        except (*READ_ERRORS, MatReadError, LookupError, TypeError) as error:
            raise InputError(
                f"{path} has no valid array {path.stem!r} of `vertices` and `faces` "
                f"({type(error).__name__}: {error}). {HINT}"
            ) from error
    return meshes


def _compute_area_vectors(triangles: Tensor) -> Tensor:
    """Return each triangle's normal, scaled to its area."""
    edges = triangles[:, 1:] - triangles[:, :1]
    return edges[:, 0].cross(edges[:, 1], dim=-1) / 2


def render_mesh(triangles: Tensor, azimuths: Tensor, generator: Generator) -> Tensor:
    """Return uint8 `[azimuths, 32, 32, 1]`: orthographic views on black, with the z axis up.

    Random surface points are projected, and each pixel is shaded by its nearest point's normal.
    """
    centered = triangles - (triangles.amin((0, 1)) + triangles.amax((0, 1))) / 2
    # In pixels, with a margin that keeps every projected point inside the image.
    triangles = centered * (IMAGE_SIZE / 2 - 1) / centered.norm(dim=-1).max()
    area_vectors = _compute_area_vectors(triangles)
    areas = area_vectors.norm(dim=-1)
    point_count = min(math.ceil(_POINTS_PER_PIXEL * areas.sum()), _MAX_POINT_COUNT)
    faces = torch.multinomial(areas, point_count, replacement=True, generator=generator)
    barycentric = F.normalize(
        torch.empty(point_count, 1, 3).exponential_(generator=generator), 1, 2
    )
    points = (barycentric @ triangles[faces])[:, 0].T.contiguous()
    normals = F.normalize(area_vectors, dim=-1)[faces]
    images = []
    for azimuth in azimuths.tolist():
        right = torch.tensor([math.cos(azimuth), math.sin(azimuth), 0])
        backward = torch.tensor([math.sin(azimuth), -math.cos(azimuth), math.tan(_ELEVATION)])
        camera = F.normalize(torch.stack([right, right.cross(backward, 0), backward]), dim=-1)
        column, row, depth = (camera @ points).add_(IMAGE_SIZE / 2).floor_()
        # The shade is the fractional part of the z-buffer's key, so one reduction finds both.
        keys = (normals @ camera[2]).abs_().mul_(_DIFFUSE_LIGHT).add_(depth).add_(_AMBIENT_LIGHT)
        pixels = column.add_(row, alpha=IMAGE_SIZE).long()
        images.append(torch.zeros(IMAGE_SIZE**2).scatter_reduce_(0, pixels, keys, "amax"))
    return (255 * torch.stack(images).frac()).byte().view(-1, IMAGE_SIZE, IMAGE_SIZE, 1)
