"""`tune` around real training functions."""

import copy
import pickle
import random
import weakref
from functools import partial

import networks
import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mer_plugin
from mer_plugin import MERHook, Regularizer, get_current_run, report_score, tune

run_search = partial(tune, maximize=False, progress=False)
ALL_METHODS = ("prepare_head", "transform_episode", "forward")


def train_classifier(regularizer, methods=ALL_METHODS, model=None, use_hook=False):
    """The score is the head's norm, so every regularizer of the head leads plain training."""
    model = model or networks.create_classifier()
    if "prepare_head" in methods:
        model[2] = regularizer.prepare_head(model[2], inner_lr=0.1)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    hook = MERHook(model, 2, regularizer) if use_hook else None
    for _ in range(3):
        episodes = networks.sample_class_episodes(2, seed=int(torch.randint(1000, ())))
        if "transform_episode" in methods:
            episodes = [regularizer.transform_episode(*episode) for episode in episodes]
        losses, learners = zip(*(networks.adapt(model, e, steps=1) for e in episodes), strict=True)
        loss = sum(map(hook, losses, learners) if hook else losses) / 2
        if "forward" in methods and not hook:
            loss = loss + regularizer(learners, initial=model)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        regularizer.eval()
        yield model[2].weight.norm()
        regularizer.train()
    return model


def get_statuses(trial):
    return {run.name.split(":")[0]: run.status for run in trial.runs}


@pytest.mark.parametrize("methods", [ALL_METHODS, ALL_METHODS[1:]])
def test_code_of_the_trial_repeats_the_selected_run(methods):
    train = partial(train_classifier, methods=methods)
    trial = run_search(train, problem_type="classification", seeds=[7])
    assert trial.best_name != "plain" and trial.code in str(trial)
    scope = {}
    exec(trial.code, scope)
    scores = [score.item() for score in train(scope["regularizer"])]
    assert scores == trial.get_runs(trial.best_name)[0].scores
    assert trial.best_result[2].weight.norm().item() == scores[-1]


def test_report_names_a_candidate_whose_result_is_dropped():
    def train(regularizer):
        labels = torch.arange(3)
        for _ in range(3):
            regularizer.transform_episode(None, labels, None, labels)
            yield torch.rand(())

    report = str(run_search(train, candidates=["plain", "shuffle"]))
    assert "shuffle: Its scores equal those of plain" in report and "plain: " not in report


def test_hook_counts_as_a_call_of_the_penalty():
    direct, hooked = (
        run_search(
            partial(train_classifier, use_hook=use_hook),
            problem_type="classification",
            prune_margin=None,
        )
        for use_hook in (False, True)
    )
    assert set(get_statuses(hooked).values()) == {"finished"}
    assert_close([run.scores for run in hooked.runs], [run.scores for run in direct.runs])


def test_default_candidates_without_their_call_are_reported_with_the_missing_line():
    train = partial(train_classifier, methods=["transform_episode"])
    trial = run_search(train, problem_type="classification")
    statuses = get_statuses(trial)
    assert statuses["normalized-head"] == statuses["relative"] == "not applicable"
    assert trial.get_runs("shuffle")[0].scores
    assert "regularizer.prepare_head(" in str(trial) and "initial=model" in str(trial)


def test_default_candidate_that_rejects_the_model_is_not_applicable():
    def train(regularizer):
        model = networks.create_classifier()
        model[2].requires_grad_(False)
        return train_classifier(regularizer, ALL_METHODS[:2], model)

    with pytest.warns(UserWarning, match="left out 'normalized-head.*frozen"):
        trial = run_search(train, problem_type="classification")
    assert get_statuses(trial)["normalized-head"] == "not applicable"
    assert trial.get_runs("shuffle")[0].scores
    with pytest.raises(ValueError, match="frozen"):
        run_search(train, problem_type="classification", candidates=["normalized-head"])


def test_normalized_head_is_not_applicable_to_a_model_that_never_calls_its_head():
    def train(regularizer):
        model = networks.create_classifier()
        model[2] = regularizer.prepare_head(model[2], inner_lr=0.1)
        return regularizer(
            [networks.perturb_parameters(model, 0.1) for _ in range(2)], initial=model
        )

    with pytest.warns(UserWarning, match="left out 'normalized-head.*never called"):
        trial = run_search(train, problem_type="classification")
    assert get_statuses(trial)["relative"] == "finished"


def test_mean_swap_is_not_applicable_to_token_indices():
    def train(regularizer):
        regularizer.transform_episode(*2 * [torch.ones(5, 3).long(), torch.randn(5)])
        return 1.0

    with pytest.warns(UserWarning, match="left out 'mean-swap'"):
        assert run_search(train, problem_type="regression").best_name == "plain"


def test_value_error_of_the_training_function_propagates_from_a_default_candidate():
    def train(regularizer):
        yield from train_classifier(regularizer)
        if regularizer.name != "plain":
            raise ValueError("my own")

    with pytest.raises(ValueError, match="my own"):
        run_search(train, problem_type="classification")


@pytest.mark.parametrize("candidates", [None, ["plain", "shuffle"]])
@pytest.mark.parametrize("is_in_eval_mode", [False, True])
def test_unused_regularizer_raises(candidates, is_in_eval_mode):
    def train(regularizer):
        if is_in_eval_mode:
            regularizer.eval().transform_episode(*networks.sample_class_episodes(1)[0])
        yield 1.0

    with pytest.raises(RuntimeError, match=r"transform_episode\(\) in training mode"):
        run_search(train, problem_type="classification", candidates=candidates)


def test_shared_model_raises_with_or_without_an_optimizer():
    model = networks.create_classifier()

    def update_manually(regularizer):
        regularizer(
            [networks.adapt(model, e)[1] for e in networks.sample_class_episodes(2)], initial=model
        )
        return 1.0

    for train in partial(train_classifier, methods=ALL_METHODS[1:2], model=model), update_manually:
        with pytest.raises(ValueError, match="a model that an earlier run has trained"):
            run_search(train, problem_type="classification")


def test_runs_may_share_a_frozen_backbone_and_copy_their_regularizer():
    backbone = networks.create_classifier()[0].requires_grad_(False)

    def train(regularizer):
        assert pickle.loads(pickle.dumps(regularizer)).name == copy.deepcopy(regularizer).name
        model = nn.Sequential(backbone, *networks.create_classifier()[1:])
        return train_classifier(regularizer, model=model)

    assert run_search(train, candidates=["plain", "relative"]).best_name == "relative"


def test_penalty_compiles_to_one_graph_inside_a_search():
    def train(regularizer):
        model = networks.create_regressor()
        learners = [networks.perturb_parameters(model, 0.1) for _ in range(2)]
        return torch.compile(regularizer, backend="eager", fullgraph=True)(learners, initial=model)

    assert run_search(train, candidates=["head-decay"]).best_score > 0


def test_each_run_gets_an_unused_regularizer():
    class Custom(Regularizer):
        pass

    def train(regularizer):
        assert not regularizer.called_methods
        return train_classifier(regularizer)

    custom = Custom()
    for candidates in [custom], {"Custom": custom}:
        trial = run_search(train, candidates=candidates, seeds=2)
        assert trial.best_candidate is custom and "candidates['Custom']" in trial.code


def test_runs_are_seeded_and_the_global_state_is_restored():
    def draw_samples():
        return torch.rand(()).item(), random.random(), np.random.random()

    def train(_):
        run = get_current_run()
        samples[run.name, run.seed] = draw_samples()
        torch.set_grad_enabled(False)
        return 1.0

    samples, draws = {}, []
    for should_search in False, True:
        torch.manual_seed(5), random.seed(5), np.random.seed(5)
        if should_search:
            run_search(train, candidates={"a": 0, "b": 0}, seeds=[3, 4])
        draws.append(draw_samples())
    assert draws[0] == draws[1] and torch.is_grad_enabled() and get_current_run() is None
    assert samples["a", 3] == samples["b", 3] != samples["b", 4] == samples["a", 4]
    assert run_search(float, candidates={"a": 0}).runs[0].seed == 5


def test_pruning_closes_the_generator_and_frees_the_losing_models():
    closed_names, references = [], []

    def train(score):
        assert sum(reference() is not None for reference in references) <= 1
        references.append(weakref.ref(model := nn.Linear(1, 1)))
        try:
            yield from 12 * [score]
        finally:
            closed_names.append(get_current_run().name)
        return model

    trial = run_search(train, candidates={"a": 2, "b": 1, "c": 9, "d": 0, "e": 9})
    assert closed_names == list("abcde") and trial.runs[2].status == "pruned"
    assert [reference() for reference in references] == [None, None, None, trial.best_result, None]


def test_report_score_replaces_yield():
    def train(score):
        while not report_score(score) and len(get_current_run().scores) < 12:
            pass
        return f"model {score}"

    trial = run_search(train, candidates={"good": 1, "bad": 2})
    assert trial.best_result == "model 1" and [len(run.scores) for run in trial.runs] == [12, 2]
    assert report_score(1.0) is False


@pytest.mark.parametrize("error_type", [KeyError, KeyboardInterrupt])
@pytest.mark.parametrize("uses_file", [False, True])
def test_interrupted_search_resumes_without_repeating_runs(error_type, uses_file, tmp_path):
    started_names, errors = [], [error_type("stop")]

    def train(score):
        started_names.append(get_current_run().name)
        yield score
        if started_names[-1] == "c" and errors:
            raise errors.pop()
        return "model"

    options = {"candidates": {"a": 2, "b": 1, "c": 3}}
    options["checkpoint_path"] = tmp_path / "runs" / "trial.pt" if uses_file else None
    with pytest.raises(error_type, match="stop") as raised:
        run_search(train, **options)
    assert raised.value.trial.best_result == "model"
    assert raised.value.trial.runs[2].status == "interrupted"
    torch.manual_seed(1)  # A new process has another initial seed.
    trial = run_search(train, **options, resume=None if uses_file else raised.value.trial)
    assert (started_names, trial.best_name, len(trial.runs)) == (list("abcc"), "b", 3)
    if uses_file:
        with pytest.raises(RuntimeError, match="holds no return values"):
            _ = trial.best_result
    else:
        assert trial.best_result == "model"


def test_checkpoint_accepts_more_candidates_and_seeds_but_no_other_search(tmp_path):
    search = partial(run_search, float, checkpoint_path=(path := tmp_path / "trial.pt"), seeds=1)
    search(candidates={"a": 2})
    trial = search(candidates={"a": 4, "b": 1}, seeds=2)
    assert [run.scores for run in trial.runs] == [[2], [4], [1], [1]]
    stored_bytes = path.read_bytes()
    for change in {"candidates": {"a": 1}}, {"maximize": True}, {"seeds": [5]}:
        with pytest.raises(ValueError, match="The trial to resume has"):
            search(**{"candidates": {"a": 4, "b": 1}, "seeds": 2} | change)
    assert path.read_bytes() == stored_bytes


def test_progress_bar_names_the_run_and_reaches_its_end(capsys):
    run_search(iter, candidates={"good": 9 * [1], "bad": 9 * [2]}, progress=True)
    last_line = capsys.readouterr().err.split("\r")[-1]
    assert "bad, seed 0: 100%" in last_line and "2.0/2 runs" in last_line


def test_in_loop_form_raises_with_the_new_form():
    model, regularizer = nn.Linear(1, 1), mer_plugin.MutualExclusivenessRegularizer()
    arguments = {"mer": regularizer, "model": model, "optimizer": None, "validate": float}
    for call in partial(tune, *arguments.values(), steps=9), partial(tune, **arguments):
        with pytest.raises(TypeError, match=r"tune\(train, problem_type"):
            call()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"candidates": None}, "problem_type is None"),
        ({"problem_type": "ranking"}, "problem_type is 'ranking'"),
        ({"candidates": "plain"}, "Pass a list"),
        ({"candidates": [0.5]}, "a dict from names"),
        ({"candidates": []}, "one or more"),
        ({"candidates": ["plain", "plain"]}, "duplicate names"),
        ({"candidates": ["plian"]}, "Unknown regularizer"),
        ({"maximize": "min"}, "maximize is 'min'"),
        ({"seeds": 0}, "seeds is 0"),
        ({"seeds": [1, 1]}, "distinct"),
        ({"prune_margin": -1}, "prune_margin is -1"),
    ],
)
def test_invalid_arguments_raise_before_training(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_search(pytest.fail, **{"candidates": ["plain"]} | options)


@pytest.mark.parametrize("score", [None, "0.5", True, (0.5, 0.1), torch.ones(2), nn.Identity()])
def test_score_that_is_not_one_number_raises(score):
    with pytest.raises(TypeError, match="not one number"):
        run_search(lambda _: score, candidates={"a": 0})
