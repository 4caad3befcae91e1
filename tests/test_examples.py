"""Each example runs from a copy of its directory, and its regularizer changes what it learns."""

import ast
import importlib
import re
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from conftest import ROOT, import_library
from torch.optim.optimizer import register_optimizer_step_post_hook

from mer_plugin import MutualExclusivenessRegularizer

LIBRARIES = [f"{name}_maml" for name in ("learn2learn", "higher", "torchopt", "torchmeta")]
GRADIENT_BASED = ["func_maml", "normalized_head", "reptile", *LIBRARIES]
BLACK_BOX = ["mann", "hypernetwork", "neuromodulation", "meta_rl"]
METRIC_BASED = ["prototypical", "matching", "siamese", "relation"]
OTHERS = ["hypernetwork_continual", "distributed_maml", "in_context", "huggingface_maml"]
OTHERS += ["mean_swap", "tune_maml"]
SOURCES = {path.stem: path.read_text("utf-8") for path in ROOT.glob("examples/*.py")}


def parse_scores(output):
    return [float(x) for x in re.findall(r"test (?:accuracy|error) (\d+\.\d+)", output)]


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    return shutil.copytree(ROOT / "examples", tmp_path_factory.mktemp("examples") / "copy")


@pytest.fixture
def run_example(example_directory, monkeypatch, capsys):
    def run_script(name, *arguments):
        if name in LIBRARIES:
            import_library(name.removesuffix("_maml"))
        monkeypatch.chdir(example_directory)
        monkeypatch.syspath_prepend(example_directory)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(f"{name}.py", run_name="__main__")
        return parse_scores(capsys.readouterr().out)

    return run_script


@pytest.fixture
def gradients():
    """The gradient at every optimizer step."""
    recorded = []

    def record_gradient(optimizer, *_):
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        recorded.append(torch.cat([p.grad.flatten() for p in parameters if p.grad is not None]))

    with register_optimizer_step_post_hook(record_gradient):
        yield recorded


@pytest.fixture
def find_effective_regularizers(run_example, gradients):
    """Find the regularizers whose first gradient differs from the unregularized one."""

    def find_names(name, regularizer_names, *arguments):
        run_example(
            name,
            *arguments,
            "--steps",
            1,
            "--episodes",
            5,
            "--regularizers",
            "none",
            *regularizer_names,
        )
        unregularized, *others = gradients
        pairs = zip(regularizer_names, others, strict=True)
        return [
            regularizer_name
            for regularizer_name, other in pairs
            if not torch.allclose(unregularized, other, atol=1e-5)
        ]

    return find_names


def test_every_script_is_tested_here():
    scripts = {name for name, source in SOURCES.items() if "__main__" in source}
    assert scripts == {*GRADIENT_BASED, *BLACK_BOX, *METRIC_BASED, *OTHERS}


def test_examples_import_public_names_only():
    imported = set()
    for node in (node for source in SOURCES.values() for node in ast.walk(ast.parse(source))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            imported |= {f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names}
    assert "mer_plugin.diagnose" in imported
    assert [name for name in imported if re.search(r"\._|mer_plugin\.experiments", name)] == []


@pytest.mark.parametrize("name", GRADIENT_BASED)
def test_regularizer_raises_accuracy_on_new_classes(name, run_example):
    unregularized, regularized = run_example(name, "--steps", 40)
    assert regularized > unregularized + 3


@pytest.mark.parametrize("name", BLACK_BOX + METRIC_BASED)
def test_each_regularizer_changes_the_gradient(name, find_effective_regularizers):
    # A metric-based model treats all labels alike, so shuffling them changes nothing.
    regularizer_names = ["shared", "absolute", "shuffle"] if name in BLACK_BOX else ["shared"]
    assert find_effective_regularizers(name, regularizer_names) == regularizer_names


def test_each_regularizer_changes_the_transformers_gradient(find_effective_regularizers):
    assert find_effective_regularizers("in_context", ["shared", "shuffle"]) == ["shared", "shuffle"]


@pytest.mark.parametrize("lora", [[], ["--lora"]], ids=["last layer", "LoRA"])
def test_each_regularizer_changes_a_pretrained_encoders_gradient(
    lora, find_effective_regularizers, real_data
):
    import_library("peft")
    regularizer_names, data = ["relative", "shuffle"], real_data / "clinc150.npz"
    assert (
        find_effective_regularizers("huggingface_maml", regularizer_names, *lora, "--data", data)
        == regularizer_names
    )


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(
    "model_type",
    ["bert", "roberta", "distilbert", "electra", "deberta-v2", "modernbert", "gpt2", "llama", "t5"],
)
def test_penalty_finds_a_sequence_classifiers_last_layer(model_type, lora):
    peft, transformers = import_library("peft"), import_library("transformers")
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "num_labels": 5}
    tokens = {"vocab_size": 100, "pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0}
    config = transformers.AutoConfig.for_model(model_type, **sizes, **tokens)
    classifiers = transformers.AutoModelForSequenceClassification
    model = classifiers.from_config(config, attn_implementation="eager")
    if lora:
        head = ["out_proj"] if model_type == "t5" else None
        options = {"task_type": "SEQ_CLS", "target_modules": "all-linear", "modules_to_save": head}
        model = peft.get_peft_model(model, peft.LoraConfig(**options))
    params = {name: p for name, p in model.named_parameters() if p.requires_grad}

    def adapt_model(sentences):
        loss = model(sentences, labels=torch.arange(5)).loss
        grads = torch.autograd.grad(loss, list(params.values()), create_graph=True)
        return {name: p - 0.1 * g for (name, p), g in zip(params.items(), grads, strict=True)}

    regularizer = MutualExclusivenessRegularizer()
    tasks = torch.nn.functional.pad(torch.randint(3, 100, (2, 5, 6)), (0, 1), value=1)
    regularizer([adapt_model(sentences) for sentences in tasks], initial=model)
    assert set(regularizer.selection.solver) == {name for name, p in params.items() if len(p) == 5}


def test_penalty_changes_a_continual_hypernetwork_from_its_second_task_on(run_example, gradients):
    run_example("hypernetwork_continual", "--steps", 1)
    unregularized, regularized = torch.stack(gradients).chunk(2)
    assert torch.allclose(unregularized[0], regularized[0])
    assert not torch.allclose(unregularized[1], regularized[1], atol=1e-5)


def test_shared_answer_penalty_makes_an_agent_explore(run_example):
    unregularized, regularized = run_example("meta_rl", "--steps", 150)
    assert regularized > unregularized + 25


def test_penalty_raises_accuracy_under_torchrun(example_directory):
    launch = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    local = "--local-addr 127.0.0.1 --rdzv-endpoint 127.0.0.1:0"
    command = [sys.executable, *f"{launch} {local} distributed_maml.py --steps 40".split()]
    unregularized, regularized = parse_scores(
        subprocess.check_output(command, cwd=example_directory, text=True, timeout=240)
    )
    assert regularized > unregularized + 3


@pytest.mark.parametrize("command", ["func_maml", "mann --episodes 5", "hypernetwork_continual"])
def test_examples_take_colour_images(command, run_example, tmp_path):
    np.savez(tmp_path / "a", images=np.random.default_rng(0).random((40, 4, 32, 32, 3)))
    assert len(run_example(*command.split(), "--steps", 1, "--data", tmp_path / "a.npz")) == 2


def test_too_few_classes_raise(run_example, tmp_path):
    np.savez(tmp_path / "a", images=np.ones((19, 4, 28, 28)))
    with pytest.raises(SystemExit, match="needs 20 classes"):
        run_example("func_maml", "--data", tmp_path / "a.npz")


@pytest.mark.parametrize("channel_count", [1, 3])
def test_encoder_gradients_match_float64_on_sparse_images(
    channel_count, example_directory, monkeypatch
):
    monkeypatch.syspath_prepend(example_directory)
    model = importlib.import_module("few_shot").FewShotModel(channel_count)
    model.summarize_support = lambda support, _: support
    images = (torch.rand(2, 8, 5, 28, 28, channel_count) < 0.02).movedim(-1, 3)
    labels, gradients = torch.arange(5).repeat(8, 1), []
    for dtype in torch.float32, torch.float64:
        _, support, queries = model.to(dtype)(images[0].to(dtype), labels, images[1].to(dtype))
        loss = torch.nn.functional.cross_entropy(support @ queries.mT, labels)
        gradients += torch.autograd.grad(loss, model.encoder[0].weight)
    assert (gradients[0] - gradients[1]).norm() < 1e-4 * gradients[1].norm()


def test_mean_swap_lowers_the_error_on_new_sensors(run_example):
    unregularized, regularized = run_example("mean_swap", "--steps", 200)
    assert regularized < 0.8 * unregularized


def test_tune_selects_a_model_that_beats_unregularized_training(run_example):
    [tuned] = run_example("tune_maml", "--steps", 20)
    unregularized, _ = run_example("func_maml", "--steps", 20)
    assert tuned > unregularized + 10


def test_remedies_is_an_alias_of_the_regularizers_flag(run_example):
    assert len(run_example("meta_rl", "--steps", 1, "--episodes", 5, "--remedies", "shared")) == 1
