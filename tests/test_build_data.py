"""benchmarks/build_data.py, on small files in each publisher's layout."""

import gzip
import importlib
import io
import json
import tarfile

import numpy as np
import pytest
from conftest import ROOT, import_library
from scipy.io import wavfile

from mer_plugin.experiments.suites import TASKS
from mer_plugin.experiments.suites.benchmark import Data

# The first row of Tox21.
ETHOXZOLAMIDE = "CCOc1ccc2nc(S(N)(=O)=O)sc2c1"
INVALID_SMILES = "C(C)(C)(C)(C)C"


@pytest.fixture
def build(monkeypatch, tmp_path):
    """Run the command, and return the arrays that it wrote."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    main = importlib.import_module("build_data").main

    def run_command(name, *paths):
        main([name, *map(str, paths), "--out", str(tmp_path / "built")])
        return load_arrays(tmp_path / "built" / f"{name}.npz")

    return run_command


def load_arrays(path):
    with np.load(path, allow_pickle=False) as arrays:
        return dict(arrays)


def save_tar(path, members):
    with tarfile.open(path, "w:gz", compresslevel=1) as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def save_tone(path, frequency, amplitude=8000, sample_rate=8000, length=2400):
    samples = amplitude * np.sin(2 * np.pi * frequency * np.arange(length) / sample_rate)
    wavfile.write(path, sample_rate, samples.astype(np.int16))


def test_omniglot_equals_reference_file(build, real_data):
    built = build("omniglot28", real_data / "images_background_small1.zip")
    reference = load_arrays(real_data / "omniglot28.npz")
    rows = np.searchsorted(reference["names"], built["names"])
    assert len(rows) == 136
    np.testing.assert_array_equal(built["names"], reference["names"][rows])
    np.testing.assert_array_equal(built["images"], reference["images"][rows], strict=True)


def test_clinc150_embeddings_equal_reference_file(build, real_data, tmp_path):
    import_library("transformers")
    reference = load_arrays(real_data / "clinc150.npz")
    text, intents = reference["text"].tolist(), reference["names"][reference["y"]].tolist()
    # The first intent gets 45 sentences, and the last gets 2.
    train = [[text[row], intents[0 if row < 45 else row]] for row in [5998, 5999, *range(45)]]
    path = tmp_path / "data_full.json"
    path.write_text(json.dumps({"train": train, "test": [["unused", "other"]]}))
    built = build("clinc150", path)
    assert built["names"].tolist() == [intents[0], intents[-1]]
    assert built["y"].tolist() == [0] * 40 + [1] * 2
    rows = [text.index(sentence) for sentence in built["text"]]
    assert set(rows[-2:]) == {5998, 5999}
    np.testing.assert_allclose(built["x"], reference["x"][rows], atol=5e-4, strict=True)


def test_cifar100_has_fine_labels_and_channels_last(build, tmp_path):
    labels = np.tile(np.arange(100, dtype=np.uint8), 21)
    planes = np.zeros((len(labels), 3, 32, 32), np.uint8)
    planes[:, 0], planes[:, 1], planes[:, 2] = labels[:, None, None], *np.indices((32, 32))
    records = np.column_stack([labels // 5, labels, planes.reshape(len(labels), -1)])
    members = {
        "cifar-100-binary/train.bin": records.tobytes(),
        "cifar-100-binary/fine_label_names.txt": b"".join(b"class_%d\n" % i for i in range(100)),
    }
    built = build("cifar100", save_tar(tmp_path / "cifar-100-binary.tar.gz", members))
    assert built["y"].tolist() == np.arange(100).repeat(20).tolist()
    assert built["x"][:, 5, 9].tolist() == [[label, 5, 9] for label in built["y"]]
    assert built["names"][99] == "class_99"
    benchmark = TASKS["cifar100"](Data(str(tmp_path / "built/cifar100.npz")))
    assert "64/16/20 classes" in benchmark.description


def test_tox21_marks_missing_outcomes_and_drops_invalid_molecules(build, real_data, tmp_path):
    import_library("rdkit")
    lines = ["NR-AR,SR-p53,mol_id,smiles", f"0,0,TOX1,{INVALID_SMILES}"]
    lines += [f"1,,TOX2,{ETHOXZOLAMIDE}", ",0,TOX3,CCO"]
    path = tmp_path / "tox21.csv.gz"
    path.write_bytes(gzip.compress("\n".join(lines).encode()))
    built = build("tox21", path)
    assert built["names"].tolist() == ["NR-AR", "SR-p53"]
    assert built["y"].tolist() == [[1, -1], [-1, 0]]
    expected = load_arrays(real_data / "tox21.npz")["x"][0]
    np.testing.assert_array_equal(built["x"][0], expected, strict=True)


def test_fsmol_keeps_up_to_60_molecules_per_label(build, tmp_path):
    import_library("rdkit")
    assays = {
        "CHEMBL2": [("CCO", "0.0")] * 70 + [(INVALID_SMILES, "1.0"), (ETHOXZOLAMIDE, "1.0")],
        "CHEMBL1": [(ETHOXZOLAMIDE, "1.0"), ("CCO", "0.0")],
    }
    for name, molecules in assays.items():
        lines = (json.dumps({"SMILES": smiles, "Property": label}) for smiles, label in molecules)
        (tmp_path / f"{name}.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    built = build("fsmol", tmp_path)
    assert built["names"].tolist() == ["CHEMBL1", "CHEMBL2"]
    assert built["group"].tolist() == [0] * 2 + [1] * 61
    assert built["y"].tolist() == [0, 1] + [0] * 60 + [1]
    assert np.array_equal(built["x"], built["x"][built["y"]])
    assert built["x"][0].sum() < built["x"][1].sum()


def test_fsdd_peaks_in_mel_band_of_tone(build, tmp_path):
    def compute_mel(frequency):
        return 2595 * np.log10(1 + frequency / 700)

    save_tone(tmp_path / "3_theo_0.wav", 1050)
    save_tone(tmp_path / "7_george_0.wav", 1050, amplitude=16000)
    built = build("fsdd", tmp_path)
    assert built["names"][built["group"]].tolist() == ["theo", "george"]
    assert built["y"].tolist() == [3, 7]
    quiet, loud = built["x"].reshape(2, 8, 24)
    band = round(25 * compute_mel(1050) / compute_mel(4000)) - 1
    assert quiet.argmax(1).tolist() == [band] * 8
    np.testing.assert_allclose((loud - quiet)[:, band], np.log(4), atol=0.01)


@pytest.mark.parametrize(
    ("arguments", "cause"), [({"sample_rate": 16000}, "8000 Hz"), ({"length": 700}, "shorter")]
)
def test_invalid_recording_exits_with_file_name(build, tmp_path, arguments, cause):
    save_tone(tmp_path / "3_theo_0.wav", 1000, **arguments)
    with pytest.raises(SystemExit, match=rf"3_theo_0\.wav .*{cause}"):
        build("fsdd", tmp_path)


@pytest.mark.parametrize("name", ["omniglot28", "clinc150", "cifar100", "tox21", "fsmol", "fsdd"])
def test_wrong_download_exits_and_writes_nothing(build, tmp_path, name):
    python_version = save_tar(tmp_path / "cifar.tar.gz", {"cifar-100-python/train": b"a,b\n1,2"})
    for path in python_version, tmp_path, tmp_path / "missing":
        with pytest.raises(SystemExit, match=f"Cannot build {name} .* Pass "):
            build(name, path)
    assert not (tmp_path / "built").exists()


def test_existing_file_is_not_overwritten(build, tmp_path):
    save_tone(tmp_path / "3_theo_0.wav", 1000)
    build("fsdd", tmp_path)
    with pytest.raises(SystemExit, match=r"fsdd\.npz exists"):
        build("fsdd", tmp_path)
