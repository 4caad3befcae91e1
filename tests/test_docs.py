"""The Python blocks of each page run, in order, as one program."""

import inspect
import re
import runpy
import textwrap

import networks
import pytest
import torch
from conftest import ROOT, import_library

from mer_plugin import MutualExclusivenessRegularizer

BLOCK = re.compile(r"```(python|diff)\n(.*?)```", re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def create_readme_scope():
    """Return what the README's snippets take from the reader's own loop."""
    model, batch = networks.create_classifier(), networks.sample_class_episodes(3)
    return {
        "torch": torch,
        "model": model,
        "optimizer": torch.optim.Adam(model.parameters()),
        "create_model": networks.create_classifier,
        "loader": [batch],
        "adapt": networks.adapt,
        "validate": lambda model: networks.adapt(model, batch[0])[0].item(),
    }


def run_blocks(text, **scope):
    for language, block in BLOCK.findall(text):
        if language == "diff":
            block = "\n".join(line[1:] for line in block.splitlines() if not line.startswith("-"))
        exec(textwrap.dedent(block), scope)
    return scope


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.stem
)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page.stem in ("learn2learn", "higher", "torchopt", "torchmeta"):
        import_library(page.stem)
    if page.stem == "huggingface":
        import_library("peft")
    if page.stem == "tune":
        import_library("optuna")
    scope = run_blocks(
        page.read_text("utf-8"), **(create_readme_scope() if page.stem == "README" else {})
    )
    if "trial" in scope:
        assert scope["trial"].best_name is not None
    if "study" in scope:
        assert len({trial.value for trial in scope["study"].trials}) == len(scope["names"])
    elif "mer" in scope and "trial" not in scope:
        assert getattr(scope["mer"], "regularizer", scope["mer"]).statistics["penalty"] != 0


def test_api_page_is_up_to_date():
    import_library("griffe")
    create_page = runpy.run_path(ROOT / "scripts/write_api.py")["create_page"]
    assert (ROOT / "docs/api.md").read_text("utf-8") == create_page(), "Run scripts/write_api.py."


def test_the_docstring_example_trains_the_model():
    assert run_blocks(inspect.getdoc(MutualExclusivenessRegularizer))["model"].weight.grad.any()


def test_every_message_in_the_troubleshooting_table_is_in_the_source():
    paths = [*ROOT.glob("mer_plugin/**/*.py"), *ROOT.glob("adapters/*.py")]
    source = re.sub(r'"\s+f?"', "", "".join(path.read_text("utf-8") for path in paths))
    messages = re.findall(
        r"^\| “(.*?)”", (ROOT / "docs/troubleshooting.md").read_text("utf-8"), re.M
    )
    assert messages
    assert [message for message in messages if message not in source] == []
