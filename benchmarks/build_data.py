"""Build a benchmark's data file from its publisher's download. docs/data.md lists the downloads.

    python benchmarks/build_data.py cifar100 cifar-100-binary.tar.gz --out data

Nothing is unpickled. `clinc150` needs transformers, and `tox21` and `fsmol` need rdkit.
The tasks read `parkinsons_updrs.data` (UCI data set 189) and the `CAD` directory of
PASCAL3D+_release1.1.zip as they are downloaded, so those two need no build.
"""

import argparse
import json
import sys
import tarfile
import zipfile
from collections import defaultdict
from io import BytesIO
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd
from PIL import Image
from scipy.io import wavfile

SEED = 0
SENTENCE_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SAMPLE_RATE, WINDOW_LENGTH, HOP_LENGTH, FFT_LENGTH = 8000, 200, 80, 256  # 25 ms every 10 ms
MEL_BAND_COUNT, SEGMENT_COUNT = 24, 8
POWER_FLOOR = 1e-8  # keeps the logarithm of silence finite


def sample_by_label(labels, max_count, generator):
    """Return the indices of up to `max_count` random rows of each label, ordered by label."""
    rows_by_label = (np.flatnonzero(labels == label) for label in np.unique(labels))
    return np.concatenate([generator.permutation(rows)[:max_count] for rows in rows_by_label])


def list_files(directory, pattern):
    paths = sorted(directory.glob(pattern))
    if not paths:
        raise ValueError(f"{directory} is not a directory with {pattern} files")
    return paths


def build_omniglot(*archive_paths):
    """Read `ARCHIVE/Alphabet/characterNN/*.png`, black on white, as 28x28 with ink at 255."""
    drawings = defaultdict(dict)
    for path in archive_paths:
        with zipfile.ZipFile(path) as archive:
            for member in map(PurePosixPath, archive.namelist()):
                if member.match("character*/[!.]*.png"):
                    image = Image.open(BytesIO(archive.read(str(member)))).convert("L")
                    pixels = np.asarray(image.resize((28, 28), Image.Resampling.NEAREST))
                    drawings["/".join(member.parts[-3:-1])][member.name] = 255 - pixels
    if not drawings:
        raise ValueError("no member matches Alphabet/characterNN/*.png")
    names = sorted(drawings)
    images = [[drawings[name][file] for file in sorted(drawings[name])] for name in names]
    return {"images": np.array(images), "names": np.array(names)}


def embed_sentences(sentences, batch_size=64):
    """Return the mean of each sentence's token embeddings, scaled to unit norm."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SENTENCE_ENCODER)
    model = AutoModel.from_pretrained(SENTENCE_ENCODER, use_safetensors=True)
    token_sums = []
    for start in range(0, len(sentences), batch_size):
        batch = sentences[start : start + batch_size]
        tokens = tokenizer(batch, padding=True, truncation=True, return_tensors="pt")
        with torch.no_grad():
            hidden = model(**tokens).last_hidden_state
        token_sums.append((hidden * tokens.attention_mask[..., None]).sum(1))
    return torch.nn.functional.normalize(torch.cat(token_sums)).half().numpy()


def build_clinc150(json_path):
    """Embed 40 sentences per intent from the `train` list of `[sentence, intent]` pairs."""
    text, intents = np.array(json.loads(json_path.read_bytes())["train"]).T
    names, labels = np.unique(intents.tolist(), return_inverse=True)
    rows = sample_by_label(labels, 40, np.random.default_rng(SEED))
    x = embed_sentences(text[rows].tolist())
    return {"x": x, "y": labels[rows].astype(np.uint8), "text": text[rows], "names": names}


def build_cifar100(archive_path):
    """Take 20 images per class. A record is a coarse label, a fine label and 3 colour planes."""
    with tarfile.open(archive_path) as archive:
        train, names = (
            archive.extractfile(f"cifar-100-binary/{name}").read()
            for name in ("train.bin", "fine_label_names.txt")
        )
    records = np.frombuffer(train, np.uint8).reshape(-1, 2 + 3 * 32 * 32)
    records = records[sample_by_label(records[:, 1], 20, np.random.default_rng(SEED))]
    x = records[:, 2:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return {"x": x, "y": records[:, 1], "names": np.array(names.decode().split())}


def compute_fingerprints(smiles_strings):
    """Return the 1,024-bit Morgan fingerprints of the valid molecules, and a mask of those."""
    from rdkit import Chem, rdBase
    from rdkit.Chem.rdFingerprintGenerator import GetMorganGenerator

    with rdBase.BlockLogs():
        molecules = [Chem.MolFromSmiles(smiles) for smiles in smiles_strings]
    generator = GetMorganGenerator(radius=2, fpSize=1024)
    fingerprints = [generator.GetFingerprintAsNumPy(m) for m in molecules if m is not None]
    return np.stack(fingerprints), np.array([m is not None for m in molecules])


def build_tox21(csv_path):
    """Read one column per assay, in which an empty cell means not measured, and `smiles`."""
    table = pd.read_csv(csv_path)
    outcomes = table.drop(columns=["mol_id", "smiles"])
    x, is_valid = compute_fingerprints(table["smiles"])
    y = outcomes.fillna(-1).to_numpy(np.int8)[is_valid]
    return {"x": x, "y": y, "names": np.array(list(outcomes))}


def build_fsmol(directory):
    """Take up to 60 inactive and 60 active molecules from each `ASSAY.jsonl.gz`."""
    paths, generator, assays = list_files(directory, "*.jsonl.gz"), np.random.default_rng(SEED), []
    if len(paths) > 256:
        raise ValueError(f"{directory} has {len(paths)} assays, and the test directory has 157")
    for index, path in enumerate(paths):
        table = pd.read_json(path, lines=True)
        x, is_valid = compute_fingerprints(table["SMILES"])
        y = table["Property"].astype(float).to_numpy(np.uint8)[is_valid]
        rows = sample_by_label(y, 60, generator)
        assays.append((x[rows], y[rows], np.full(len(rows), index, np.uint8)))
    x, y, group = map(np.concatenate, zip(*assays, strict=True))
    names = np.array([path.name.removesuffix(".jsonl.gz") for path in paths])
    return {"x": x, "y": y, "group": group, "names": names}


def create_mel_filters():
    """Return `[bands, FFT bins]`: triangles of height 1, evenly spaced in mel from 0 Hz."""
    edges = np.geomspace(700, 700 + SAMPLE_RATE / 2, MEL_BAND_COUNT + 2) - 700
    frequencies = np.fft.rfftfreq(FFT_LENGTH, 1 / SAMPLE_RATE)
    return np.stack(
        [
            np.interp(frequencies, edges[band : band + 3], [0, 1, 0])
            for band in range(MEL_BAND_COUNT)
        ]
    )


def compute_log_mel_features(wav_path, mel_filters):
    """Return the mean log power of each mel band in each of 8 segments, flattened."""
    sample_rate, samples = wavfile.read(wav_path)
    if (sample_rate, samples.dtype, samples.ndim) != (SAMPLE_RATE, np.int16, 1):
        raise ValueError(f"{wav_path} is not 16-bit mono audio at {SAMPLE_RATE} Hz")
    if len(samples) < WINDOW_LENGTH + (SEGMENT_COUNT - 1) * HOP_LENGTH:
        raise ValueError(f"{wav_path} is shorter than {SEGMENT_COUNT} windows")
    frames = np.lib.stride_tricks.sliding_window_view(samples / 2**15, WINDOW_LENGTH)[::HOP_LENGTH]
    power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW_LENGTH), FFT_LENGTH)) ** 2
    log_mel = np.log(power @ mel_filters.T + POWER_FLOOR)
    return np.concatenate([segment.mean(0) for segment in np.array_split(log_mel, SEGMENT_COUNT)])


def build_fsdd(directory):
    """Read the recordings `DIGIT_SPEAKER_INDEX.wav`."""
    paths, mel_filters = list_files(directory, "[0-9]_*_*.wav"), create_mel_filters()
    digits, speakers, _ = zip(*(path.stem.split("_") for path in paths), strict=True)
    names, group = np.unique(speakers, return_inverse=True)
    x = np.array([compute_log_mel_features(path, mel_filters) for path in paths], np.float16)
    return {
        "x": x,
        "y": np.array(digits, np.uint8),
        "group": group.astype(np.uint8),
        "names": names,
    }


BUILDERS = {
    "omniglot28": (build_omniglot, "images_background.zip and images_evaluation.zip"),
    "clinc150": (build_clinc150, "data/data_full.json of github.com/clinc/oos-eval"),
    "cifar100": (build_cifar100, "cifar-100-binary.tar.gz, not the Python version"),
    "tox21": (build_tox21, "datasets/tox21.csv.gz of github.com/deepchem/deepchem"),
    "fsmol": (build_fsmol, "the test directory of the FS-Mol download"),
    "fsdd": (build_fsdd, "the recordings directory of the Free Spoken Digit Dataset"),
}
"""For each file's name, its builder and the download that the builder reads."""


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="name", required=True)
    for name, (build, download) in BUILDERS.items():
        command = commands.add_parser(name, help=f"from {download}")
        path_count = "+" if build is build_omniglot else 1
        command.add_argument("paths", nargs=path_count, type=Path, metavar="PATH", help=download)
        command.add_argument("--out", type=Path, default=Path(), help=f"directory for {name}.npz")
    options = parser.parse_args(arguments)
    build, download = BUILDERS[options.name]
    output_path = options.out / f"{options.name}.npz"
    try:
        if output_path.exists():
            sys.exit(f"{output_path} exists. Delete it, or pass another directory to --out.")
        arrays = build(*options.paths)
    except ModuleNotFoundError as error:
        sys.exit(f"Building {options.name} needs {error.name}. Run: pip install {error.name}")
    except (
        OSError, EOFError, ValueError, LookupError, tarfile.TarError, zipfile.BadZipFile
    ) as error:  # fmt: skip
        sys.exit(f"Cannot build {options.name} ({type(error).__name__}: {error}). Pass {download}.")
    options.out.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(output_path, **arrays)
    print(output_path, *(f"{key}{list(array.shape)}" for key, array in arrays.items()))


if __name__ == "__main__":
    main()
