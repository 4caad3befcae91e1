import importlib
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"

ROOT = Path(__file__).parents[1]


def skip_unavailable(reason):
    """Skip, except in CI, where everything must be there."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def import_library(name):
    try:
        if name == "torchmeta":
            importlib.import_module("mer_plugin.adapters.torchmeta").patch()
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        skip_unavailable(f"{error.name} is not installed: run scripts/setup dev")


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    """The directory with the data files that docs/contributing.md lists."""
    directory = os.environ.get("MER_PLUGIN_TEST_DATA")
    if not directory:
        skip_unavailable("MER_PLUGIN_TEST_DATA is not set")
    return Path(directory)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return request.param
