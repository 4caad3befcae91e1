import hashlib
import logging
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from mer_plugin.experiments.data import images
from mer_plugin.experiments.data.class_directories import group_files
from mer_plugin.experiments.errors import InputError
from mer_plugin.experiments.suites import TASKS
from mer_plugin.experiments.suites.benchmark import Data


def draw_bar(seed):
    pixels = np.full((56, 56), 255, np.uint8)
    pixels[2 * seed : 2 * seed + 8, 8:40] = 0
    return Image.fromarray(pixels)


def write_classes(root, class_count=8, name="{c}/{i}.png", convert=lambda image: image):
    for c in range(class_count):
        for i in range(2):
            path = root / name.format(c=c, i=i)
            path.parent.mkdir(parents=True, exist_ok=True)
            convert(draw_bar(c + i)).save(path)
    return root


def read_images(source):
    return torch.stack(list(images.read_classes(str(source)).values()))


def convert_to_transparent(image, ink=0):
    return Image.merge("LA", [Image.new("L", image.size, ink), ImageOps.invert(image)])


def convert_depth(image, dark, light, dtype):
    return Image.fromarray(np.where(np.asarray(image), light, dark).astype(dtype))


@pytest.mark.parametrize(
    ("name", "convert"),
    [
        ("Alphabet/deep/Class {c}/{i}.PNG", lambda image: image.convert("1")),
        ("{c}/{i}.bmp", lambda image: image.convert("RGB")),
        ("{c}/{i}.gif", lambda image: image.convert("P")),
        ("{c}/{i}.png", convert_to_transparent),
        ("{c}/{i}.png", lambda image: convert_to_transparent(image, ink=255)),
        ("{c}/{i}.tif", lambda image: convert_depth(image, 0.1, 0.9, np.float32)),
        ("{c}/{i}.tif", lambda image: convert_depth(image, -1000, 3000, np.int32)),
        ("{c}/{i}.png", lambda image: convert_depth(image, 784, 1008, np.uint16)),
        ("{c}/{i}.png", lambda image: convert_depth(image, 0, 1, np.uint8)),
        ("{c}/{i}.tif", lambda image: Image.fromarray(np.asarray(image).astype(np.uint16) * 257)),
    ],
)
def test_file_format_does_not_change_the_pixels(tmp_path, name, convert):
    clean = read_images(write_classes(tmp_path / "clean"))
    assert clean.shape == (8, 2, 28, 28, 1)
    assert clean[0, 0, :4, 4:20].eq(255).all()
    directory = write_classes(tmp_path / "messy", name=name, convert=convert)
    for stray in ".DS_Store", "notes.txt", "__MACOSX/0/1.png", "0/._1.png", "0/Thumbs.db":
        (directory / stray).parent.mkdir(parents=True, exist_ok=True)
        (directory / stray).write_text("no image")
    draw_bar(0).save(directory / "preview.png")
    assert torch.equal(read_images(directory), clean)
    assert torch.equal(
        read_images(shutil.make_archive(tmp_path / "zipped", "zip", directory)), clean
    )


def group_directories(directories, repeated_names=None):
    names = [f"{directory}/{index}.png" for directory in directories for index in range(2)]
    classes = group_files(Path(), names, repeated_names).values()
    return [sorted({name.rpartition("/")[0] for name in files}) for files in classes]


@pytest.mark.parametrize("layout", ["{0}/{1}", "set/{0}_images/{0}/{1}", "{0}2017/A/{1}"])
@pytest.mark.parametrize("names", [("cat", "dog"), ("kind0", "kind1")])
def test_class_is_merged_across_splits(layout, names, caplog):
    caplog.set_level(logging.INFO)
    expected = [[layout.format(split, name) for split in ("Train", "val")] for name in names]
    assert group_directories(chain(*expected)) == expected
    assert f"one class is {' and '.join(expected[0])}, with 4 images" in caplog.text


@pytest.mark.parametrize(
    ("directories", "repeated_names", "expected"),
    [
        ("train/car train/train val/Car test", None, ["train/car val/Car", "train/train"]),
        ("bus test_tube train", None, ["bus", "test_tube", "train"]),
        ("A a b", None, ["A", "a", "b"]),
        ("A/c1 A/c2 B/c1 B/c2", None, ["A/c1", "A/c2", "B/c1", "B/c2"]),
        ("train/0 train/1 val/0", "same", ["train/0 val/0", "train/1"]),
        ("train/0 train/1 val/0", "different", ["train/0", "val/0", "train/1"]),
        ("A/bat A/cat B/bat B/hat", "different", ["A/bat", "A/cat", "B/bat", "B/hat"]),
    ],
)
def test_each_directory_of_images_is_a_class(directories, repeated_names, expected):
    classes = group_directories(directories.split(), repeated_names)
    assert [" ".join(group) for group in classes] == expected


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        ("day1/cat day1/dog day2/cat day2/owl", "day1/cat and day2/cat .*merge them"),
        ("train/0 train/1 val/0 val/1", "train/0 and val/0 .*--repeated-names"),
        ("train/c0 train/c1 val/c0", "train/c0 and val/c0 .*--repeated-names"),
        ("run1/test run1/training run2/test", "run1/test/0.png .*not in a class directory"),
        ("run1/support run1/query run2/query", "run1/query/0.png .*not in a class directory"),
        ("cat cat/thumbnails dog", "cat/0.png .*not in a class directory"),
    ],
)
def test_ambiguous_layout_raises(directories, message):
    with pytest.raises(InputError, match=message):
        group_directories(directories.split())


def test_links_add_only_new_directories(tmp_path):
    root = write_classes(tmp_path / "data/v2").parent
    outside = write_classes(tmp_path / "outside", class_count=2)
    links = {"latest": "v2", "v2/0/up": "..", "v2/1/top": tmp_path, "v2/2/next": "../3"}
    for name, target in (links | {"v2/8": outside / "0", "v2/9": outside / "0"}).items():
        (root / name).symlink_to(target)
    (outside / "0/up").symlink_to("..")
    assert list(images.read_classes(str(root))) == [f"v2/{index}" for index in range(9)]


def test_class_count_is_checked_before_decoding(tmp_path):
    for path in write_classes(tmp_path, class_count=7).glob("*/*"):
        path.write_text("no image")
    with pytest.raises(InputError, match=r"has 7 classes.*need 8"):
        TASKS["images"](Data(str(tmp_path)))


@pytest.mark.parametrize("names", [("images", "labels"), ("x", "y")])
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_labelled_array_reads_like_an_array_by_class(tmp_path, names, axes):
    pixels = np.random.default_rng(0).integers(0, 255, (8, 2, 32, 32, 3), np.uint8)
    np.savez(tmp_path / "nested.npz", images=pixels, labels=list("abcdefgh"))
    flat = np.concatenate(pixels.swapaxes(0, 1)).transpose(axes)
    np.savez(tmp_path / "flat.npz", **{names[0]: flat, names[1]: np.arange(16)[:, None] % 8})
    assert torch.equal(read_images(tmp_path / "flat.npz"), read_images(tmp_path / "nested.npz"))


@pytest.mark.parametrize(
    ("outlier", "message"), [(1e9, "read as blank"), (np.nan, r"0\.tif holds NaN")]
)
def test_outlier_pixel_does_not_blank_the_other_images(tmp_path, outlier, message):
    write_classes(
        tmp_path, name="{c}/{i}.tif", convert=lambda i: convert_depth(i, 0, 1, np.float32)
    )
    convert_depth(draw_bar(0), outlier, 0, np.float32).save(tmp_path / "0/0.tif")
    with pytest.raises(InputError, match=message):
        read_images(tmp_path)


@pytest.mark.parametrize("suffix", ["jfif", "avif", "tga"])
def test_every_format_of_pillow_is_read(tmp_path, suffix):
    assert len(read_images(write_classes(tmp_path, name="{c}/{i}." + suffix))) == 8


def test_colour_is_kept(tmp_path):
    Image.new("RGB", (9, 9), "red").save(write_classes(tmp_path) / "0" / "0.png")
    assert read_images(tmp_path)[0, 0, 0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize(
    "convert", [lambda a: a, lambda a: a > 0, lambda a: a / 255, lambda a: a // 255]
)
def test_arrays_of_any_number_type_read_alike(tmp_path, convert):
    pixels = (np.random.default_rng(0).random((8, 2, 28, 28)) > 0.8).astype(np.uint8) * 255
    np.savez(tmp_path / "a.npz", Images=convert(pixels))
    assert np.array_equal(read_images(tmp_path / "a.npz")[..., 0], pixels)


@pytest.mark.parametrize(
    ("corrupt", "source", "message"),
    [
        (lambda root: (root / "3/1.png").write_text("x"), "", r"3.1\.png is not a readable image"),
        (lambda root: (root / "3/1.png").unlink(), "", "Class 3 .* too few images: 1"),
        (lambda root: None, "3", "no directories of images"),
        (lambda root: None, "gone", "gone does not exist"),
        (lambda root: (root / "a.zip").write_text("x"), "a.zip", "a.zip is not a readable zip"),
        (lambda root: (root / "a.npz").write_text("x"), "a.npz", "a.npz is not a readable .npz"),
        (lambda root: np.savez(root / "a", z=[1]), "a.npz", "no array 'images'"),
        (lambda root: np.savez(root / "a", images=np.ones((9, 32, 32, 3))), "a.npz", "'labels'"),
        (lambda root: np.savez(root / "a", images=[1]), "a.npz", r"shape \(1,\)"),
        (lambda root: np.savez(root / "a", images=[{}]), "a.npz", "Object arrays cannot be loaded"),
    ],
)
def test_invalid_images_raise_with_the_cause(tmp_path, corrupt, source, message):
    corrupt(write_classes(tmp_path))
    with pytest.raises(InputError, match=message):
        TASKS["images"](Data(str(tmp_path / source)))


def test_omniglot_is_downloaded_checked_and_cached(tmp_path, monkeypatch):
    checksums = {}
    for name in images.OMNIGLOT_ARCHIVES:
        directory = write_classes(tmp_path / "source" / name, name=name + "/A/{c}/{i}.png")
        shutil.make_archive(tmp_path / name.removesuffix(".zip"), "zip", directory)
        checksums[name] = "md5:" + hashlib.md5((tmp_path / name).read_bytes()).hexdigest()
    monkeypatch.setattr(images.pooch, "os_cache", lambda name: tmp_path / "cache")
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(images, "OMNIGLOT_URL", url)
        with pytest.raises(InputError, match=r"Cannot download.*hash"):
            images.read_classes("omniglot")
        monkeypatch.setattr(images, "OMNIGLOT_ARCHIVES", checksums)
        assert len(images.read_classes("omniglot")) == 16
        server.shutdown()
    assert len(images.read_classes("omniglot")) == 16
    monkeypatch.setenv("MER_PLUGIN_OMNIGLOT_URL", f"{url}/mirror")
    with pytest.raises(InputError, match=r"Cannot download.*/mirror/"):
        images.read_classes("omniglot")


def test_real_data_sets_have_the_expected_splits(real_data):
    def get_description(task, name):
        return TASKS[task](Data(str(real_data / name))).description

    assert get_description("images", "omniglot28.npz").endswith("1100/100/423 classes")
    assert get_description("images", "images_background_small1.zip").endswith("81/20/35 classes")
    assert get_description("parkinsons", "parkinsons_updrs.data").endswith("26/8/8 tasks")
