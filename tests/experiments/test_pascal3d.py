"""Reading and rendering meshes, and the pose task on them."""

import math
from itertools import product

import numpy as np
import pytest
import torch
from scipy.io import savemat
from scipy.spatial import ConvexHull
from torch.testing import assert_close

from mer_plugin.experiments.data import meshes, samplers
from mer_plugin.experiments.errors import InputError
from mer_plugin.experiments.suites import TASKS
from mer_plugin.experiments.suites.benchmark import Data, load_benchmark

CUBE_VERTICES = np.array(list(product((-1.0, 1.0), repeat=3)))
CUBE_FACES = ConvexHull(CUBE_VERTICES).simplices + 1


def save_category(directory, category, vertices_and_faces):
    records = np.array([vertices_and_faces], [("vertices", object), ("faces", object)])
    savemat(directory / f"{category}.mat", {category: records})


def save_thin_boxes(directory, count):
    scales = [(1, 0.02 * (index + 1), 0.05) for index in range(count)]
    save_category(directory, "bus", [(CUBE_VERTICES * scale, CUBE_FACES) for scale in scales])


def render_box(half_extents, azimuths, center=(0, 0, 0)):
    triangles = torch.tensor((CUBE_VERTICES * half_extents + center)[CUBE_FACES - 1]).float()
    return meshes.render_mesh(triangles, torch.tensor(azimuths), torch.Generator().manual_seed(0))


@pytest.mark.parametrize("azimuth", [0, 0.6, math.pi / 2, 4])
def test_box_silhouette_has_orthographic_width_and_height(azimuth):
    x, y, z = half_extents = 3, 1, 2
    [image] = render_box(half_extents, [azimuth], center=(50, -7, 2))
    pixels_per_unit = 15 / math.hypot(*half_extents)
    cos, sin = abs(math.cos(azimuth)), abs(math.sin(azimuth))
    expected_width = 2 * (x * cos + y * sin)
    expected_height = 2 * z * math.cos(math.pi / 6) + (x * sin + y * cos)
    assert int(image.any(0).sum()) == pytest.approx(expected_width * pixels_per_unit, abs=2)
    assert int(image.any(1).sum()) == pytest.approx(expected_height * pixels_per_unit, abs=2)


def test_nearest_surface_hides_others_and_top_is_up():
    """The top face covers the upper rows, and hides the back face, which is brighter."""
    [image] = render_box((1, 1, 1), [0.0]).float()
    top_shade, front_shade = (255 * (0.2 + 0.75 * cosine) for cosine in (0.5, 0.75**0.5))
    assert image[5:11, 10:22].median() == pytest.approx(top_shade, abs=1)
    assert image[15:26, 10:22].median() == pytest.approx(front_shade, abs=1)


def test_targets_are_azimuths_of_their_images(tmp_path):
    save_thin_boxes(tmp_path, 5)
    batch = TASKS["pascal3d"](Data(str(tmp_path))).train(4, torch.Generator().manual_seed(0))
    assert batch.support_x.shape == batch.query_x.shape == (4, 15, 32, 32, 1)
    targets = torch.cat([batch.support_y, batch.query_y], 1)[..., 0]
    assert all(len(task_targets.unique()) == 30 for task_targets in targets)
    widths = torch.cat([batch.support_x, batch.query_x], 1).any(2).sum((2, 3))
    assert_close(widths.float(), 30 * (targets * math.tau / 10).cos().abs(), rtol=0, atol=5)


def test_offsets_are_constant_in_task_and_wrap_at_10():
    view_indices = torch.arange(100).view(1, 100, 1)
    sampler = samplers.ObjectViews(view_indices.byte(), view_indices / 100, offset_count=4)
    batch = sampler(40, torch.Generator().manual_seed(0))
    targets = torch.cat([batch.support_y, batch.query_y], 1)
    azimuths = 25.5 * torch.cat([batch.support_x, batch.query_x], 1)
    offsets = (10 * (targets - azimuths)).round() % 100 / 10
    assert targets.min() >= 0 and targets.max() < 10
    assert (offsets == offsets[:, :1]).all()
    assert offsets.unique().tolist() == [0, 2.5, 5, 7.5]


def test_offsets_apply_only_to_training(tmp_path):
    save_thin_boxes(tmp_path, 5)
    benchmark = TASKS["pascal3d-offsets"](Data(str(tmp_path)))
    splits = benchmark.train, benchmark.validation, benchmark.test
    assert [split.offset_count for split in splits] == [4, 1, 1]


def test_five_splits_test_every_object_once(tmp_path):
    save_thin_boxes(tmp_path, 5)
    test_objects, digests = [], set()
    for split_index in range(5):
        benchmark = load_benchmark(TASKS["pascal3d"], Data(str(tmp_path), split_index=split_index))
        splits = benchmark.train, benchmark.validation, benchmark.test
        assert len(torch.cat([split.azimuths for split in splits]).unique(dim=0)) == 5
        test_objects.append(benchmark.test.azimuths)
        digests.add(benchmark.digest)
    assert len(torch.cat(test_objects).unique(dim=0)) == 5
    save_thin_boxes(tmp_path, 6)
    assert digests.isdisjoint({load_benchmark(TASKS["pascal3d"], Data(str(tmp_path))).digest})
    assert len(digests) == 1


def test_network_accepts_rendered_images(tmp_path):
    save_thin_boxes(tmp_path, 5)
    benchmark = TASKS["pascal3d"](Data(str(tmp_path)))
    batch = benchmark.train(2, torch.Generator().manual_seed(0))
    assert benchmark.learner(benchmark.recipe)(batch, 1).output.shape == batch.query_y.shape


def test_symmetric_categories_are_skipped(tmp_path):
    for category in "bottle", "sofa", "train":
        save_category(tmp_path, category, [(CUBE_VERTICES, CUBE_FACES)])
    [triangles] = meshes.read_meshes(tmp_path)
    assert np.array_equal(triangles, CUBE_VERTICES[CUBE_FACES - 1])


def test_real_directory_has_50_meshes(real_data):
    assert len(meshes.read_meshes(real_data / "pascal3d_cad")) == 50


@pytest.mark.parametrize(
    ("vertices", "faces", "cause"),
    [
        (CUBE_VERTICES, CUBE_FACES - 1, "face indices from 1"),
        (CUBE_VERTICES, CUBE_FACES + 1, "out of bounds"),
        (CUBE_VERTICES[:, :2], CUBE_FACES, "3 columns"),
        (CUBE_VERTICES * 0, CUBE_FACES, "zero or not finite"),
        (CUBE_VERTICES * np.nan, CUBE_FACES, "zero or not finite"),
    ],
)
def test_invalid_mesh_raises_with_file_and_cause(tmp_path, vertices, faces, cause):
    save_category(tmp_path, "sofa", [(vertices, faces)])
    with pytest.raises(InputError, match=rf"sofa\.mat .*{cause}"):
        meshes.read_meshes(tmp_path)


@pytest.mark.parametrize("content", [b"", 50 * b"text", {"other": 1}, {"sofa": np.ones(3)}])
def test_other_file_content_raises_with_file_name(tmp_path, content):
    path = tmp_path / "sofa.mat"
    savemat(path, content) if isinstance(content, dict) else path.write_bytes(content)
    with pytest.raises(InputError, match=r"sofa\.mat has no valid array"):
        meshes.read_meshes(tmp_path)


def test_missing_or_small_directory_raises(tmp_path):
    for path in None, str(tmp_path), str(tmp_path / "missing"):
        with pytest.raises(InputError, match="Pass the CAD directory"):
            TASKS["pascal3d"](Data(path))
    save_thin_boxes(tmp_path, 4)
    with pytest.raises(InputError, match="has 4 meshes"):
        TASKS["pascal3d"](Data(str(tmp_path)))
