"""Each kind of model gets its own verdict, and a next step that runs."""

import ast
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from mer_plugin import diagnose, memorization_score
from mer_plugin._diagnosis import Estimate

WAYS, CLASS_COUNT = 5, 40
CENTRES = torch.randn(2 * CLASS_COUNT, 32, generator=torch.Generator().manual_seed(0))


def generate_episodes(draw_centres, noise, count=60):
    y = torch.arange(WAYS)
    for _ in range(count):
        centres = draw_centres()
        x, query = (centres[y.repeat(n)] + noise * torch.randn(n * WAYS, 32) for n in (1, 4))
        yield x, y, query, y.repeat(4)


def generate_fixed(noise=0.3):
    """Training class i always has the label i mod WAYS."""
    first = WAYS * torch.arange(CLASS_COUNT // WAYS)
    return generate_episodes(
        lambda: CENTRES[first[torch.randint(8, (WAYS,))] + torch.arange(WAYS)], noise
    )


def generate_new(noise=0.3):
    return generate_episodes(
        lambda: CENTRES[CLASS_COUNT + torch.randperm(CLASS_COUNT)[:WAYS]], noise
    )


def generate_shared(noise=0.3):
    """The same classes under the same labels, each task in a style of its own."""
    return generate_episodes(lambda: CENTRES[:WAYS] + 0.3 * torch.randn(32), noise)


def compute_memorized_logits(query):
    return -torch.cdist(query, CENTRES[:CLASS_COUNT]).view(len(query), -1, WAYS).amin(1)


def predict_from_memory(x, y, query):
    return compute_memorized_logits(query)


def predict_nearest(x, y, query):
    return -torch.cdist(query, x) @ F.one_hot(y, WAYS).float()


def predict_from_label_features(x, y, query):
    """A head that follows any permutation, on features that are the training labels."""
    features = compute_memorized_logits(query).softmax(1)
    return predict_nearest(compute_memorized_logits(x).softmax(1), y, features) + 0.3 * features


def predict_randomly(x, y, query):
    return torch.randn(len(query), WAYS)


# The prediction function, the training tasks, the held-out tasks and the expected kind.
CASES = {
    "memory": (predict_from_memory, generate_fixed, generate_new, "memorizes"),
    "backbone": (predict_from_label_features, generate_fixed, generate_new, "memorizes"),
    "shared": (predict_from_memory, generate_shared, generate_shared, "prior"),
    "shared, noisy": (predict_from_memory, generate_shared, lambda: generate_shared(3), "prior"),
    "nearest, noisy": (predict_nearest, generate_fixed, lambda: generate_new(1.5), "overfits"),
    "nearest, shared": (predict_nearest, generate_shared, lambda: generate_shared(2), "overfits"),
    "nearest": (predict_nearest, generate_fixed, generate_new, "adapts"),
    "random": (predict_randomly, generate_fixed, generate_new, "untrained"),
}
KINDS_WITHOUT_HELD_OUT = {predict_from_memory: "memorizes or prior", predict_randomly: "untrained"}


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_classifier_is_distinguished(case):
    predict, train, held_out, kind = CASES[case]
    diagnosis = diagnose(predict, train(), held_out(), model=[])
    assert diagnosis.kind == kind
    assert diagnosis.memorizes == bool(diagnosis.evidence) == (kind == "memorizes")
    assert ("shuffle" in diagnosis.next_step) == diagnosis.memorizes
    assert all(repr(name) in diagnosis.next_step for name in diagnosis.regularizers)
    assert diagnosis.verdict in str(diagnosis) and ast.parse(diagnosis.next_step).body

    train_only = diagnose(predict, train(), model=[])
    assert train_only.kind == KINDS_WITHOUT_HELD_OUT.get(predict, "adapts or overfits")
    assert not train_only.learned or "cannot be known" in train_only.verdict
    assert "tune(" not in train_only.next_step


def test_backbone_that_memorizes_is_suspected_from_its_score_before_adaptation():
    diagnosis = diagnose(
        predict_from_label_features, generate_fixed(), model=[], unadapted=compute_memorized_logits
    )
    assert diagnosis.memorizes and "before it adapts" in diagnosis.verdict
    assert "permuted" not in diagnosis.verdict


def test_random_network_that_is_right_by_chance_is_untrained():
    lucky_count = 0
    for _ in range(12):
        model, train = nn.Linear(32, WAYS), list(generate_shared())[:30]
        diagnosis = diagnose(
            lambda x, y, q, model=model: model(q), train, model=model, unadapted=model
        )
        lucky_count += diagnosis.scores["after"].mean > 0.3
        assert diagnosis.kind == "untrained", diagnosis
    assert lucky_count >= 2


@pytest.mark.parametrize("ways", [2, 3, 5])
def test_untrained_network_is_not_flagged_on_shared_labels(ways):
    def generate_tasks():
        while True:
            x, y = CENTRES[:ways] + torch.randn(2, ways, 32) / 2, torch.arange(ways)
            yield x[0], y, x[1], y

    for _ in range(4):
        model = nn.Linear(32, ways)
        diagnosis = diagnose(
            lambda x, y, query, model=model: model(query),
            generate_tasks(),
            generate_tasks(),
            model=[],
            unadapted=model,
            episodes=20,
        )
        assert not diagnosis.memorizes, diagnosis


@pytest.mark.parametrize("classes_per_label", [1, 2])
def test_prototypes_on_few_training_classes_are_not_flagged(classes_per_label):
    def draw_centres():
        return CENTRES[WAYS * torch.randint(classes_per_label, (WAYS,)) + torch.arange(WAYS)]

    def predict(x, y, query):
        return predict_nearest(x, y, query) + torch.randn(len(query), WAYS) / 10

    train = generate_episodes(draw_centres, 0.3)
    diagnosis = diagnose(predict, train, generate_new(1.5), model=[])
    assert diagnosis.scores["swapped"].mean > 0.5 and diagnosis.kind == "overfits"


def generate_multi_label_tasks(label_count, is_fixed):
    for _ in range(100):
        order = torch.arange(label_count) if is_fixed else torch.randperm(label_count)
        x = (torch.rand(2, 24, label_count) < 0.3).float()
        yield x[0] - 0.5, x[0][:, order], x[1] - 0.5, x[1][:, order]


@pytest.mark.parametrize("label_count", [2, 6])
@pytest.mark.parametrize(
    ("reads_support", "is_shared", "kind"),
    [(False, False, "memorizes"), (False, True, "prior"), (True, False, "adapts")],
)
def test_each_kind_of_multi_label_model_is_distinguished(
    label_count, reads_support, is_shared, kind
):
    def predict(x, y, query):
        return query @ torch.linalg.lstsq(x, y - 0.5).solution if reads_support else query

    train, held_out = (generate_multi_label_tasks(label_count, each) for each in (True, is_shared))
    assert diagnose(predict, train, held_out, model=[]).kind == kind


def test_only_borderline_scores_get_more_episodes_and_only_by_default():
    def generate_tasks(accuracy):
        while True:
            y = torch.randperm(WAYS)
            yield y, y, (torch.rand(WAYS) < accuracy).long(), y

    def predict(x, y, is_right):
        return F.one_hot((y + 1 - is_right) % WAYS, WAYS).float()

    def count_episodes(held_out_accuracy, **arguments):
        tasks = generate_tasks(0.8), generate_tasks(held_out_accuracy)
        return diagnose(predict, *tasks, model=[], **arguments).episode_counts

    assert set(count_episodes(0.4).values()) == {100}
    assert set(count_episodes(0.74, episodes=30).values()) == {30}
    counts = count_episodes(0.74)
    assert 100 < counts["held_out"] <= 800 and counts["held_out_swapped"] == 100


def test_knowing_which_label_is_common_is_no_memorization():
    def generate_imbalanced(noise):
        for x, y, query, labels in generate_new(noise):
            common = query[labels == 0].repeat(3, 1)
            yield x, y, torch.cat([query, common]), F.pad(labels, (0, len(common)))

    def predict(*task):
        return predict_nearest(*task) + torch.tensor([1.5, 0, 0, 0, 0])

    diagnosis = diagnose(predict, generate_imbalanced(0.9), generate_imbalanced(1.2), model=[])
    assert diagnosis.kind in ("prior", "overfits")


def generate_curves(amplitude, cue):
    """y = A sin(u). The input is u and a cue, which `cue` makes from A."""
    for _ in range(100):
        a, u = amplitude(), torch.rand(2, 10, 1) * 6 - 3
        x, y = F.pad(u, (0, 1), value=float(cue(a))), a * u.sin() + torch.randn_like(u) / 10
        yield x[0], y[0], x[1], y[1]


def draw_amplitude(_=None):
    return 4 * torch.rand(())


def predict_from_cue(x, y, query):
    return query[:, 1] * query[:, 0].sin()


def predict_by_least_squares(x, y, query):
    return query[:, :1].sin() @ torch.linalg.lstsq(x[:, :1].sin(), y).solution


@pytest.mark.parametrize(
    ("predict", "cue", "kind"),
    [
        (predict_from_cue, draw_amplitude, "memorizes"),
        (predict_from_cue, float, "prior"),
        (predict_by_least_squares, draw_amplitude, "adapts"),
    ],
)
def test_each_kind_of_regressor_is_distinguished(predict, cue, kind):
    diagnosis = diagnose(
        predict,
        generate_curves(draw_amplitude, float),
        generate_curves(draw_amplitude, cue),
        model=[],
    )
    assert diagnosis.kind == kind
    assert "permuted" not in diagnosis.verdict and "shuffle" not in diagnosis.next_step


PATIENTS = torch.randn(60, 4, generator=torch.Generator().manual_seed(1))


def generate_patients(first_index):
    """The inputs are two constants of the patient and a measurement with an arbitrary slope."""
    for patient in PATIENTS[first_index + torch.randint(30, (100,))]:
        measurement = torch.randn(2, 3, 1) / 3
        x = torch.cat([patient[:2].expand(2, 3, 2), measurement], -1)
        y = patient[2] + patient[3] * measurement + torch.randn(2, 3, 1) / 10
        yield x[0], y[0], x[1], y[1]


def predict_for_known_patients(x, y, query):
    """Take the level from the support set, and the slope from the nearest known patient."""
    slope = PATIENTS[torch.cdist(query[:, :2], PATIENTS[:30, :2]).argmin(1), 3:]
    assert PATIENTS[:, :2].min() <= query[:, :2].min() <= query[:, :2].max() <= PATIENTS.max()
    return y.mean() + slope * (query[:, 2:] - x[:, 2].mean())


def test_regressor_that_recognizes_its_tasks_is_sent_to_mean_swap():
    tasks = generate_patients(0), generate_patients(30)
    diagnosis = diagnose(predict_for_known_patients, *tasks, model=[])
    assert diagnosis.scores["swapped"].mean > diagnosis.guess
    assert diagnosis.kind == "memorizes" and "reveal the training task" in diagnosis.verdict
    assert diagnosis.regularizers[0] == "mean-swap"
    assert "problem_type='regression', maximize=False" in diagnosis.next_step


def test_regressor_that_ignores_a_revealing_input_is_not_flagged():
    def predict(x, y, query):
        return y.mean().expand(3)

    diagnosis = diagnose(predict, generate_patients(0), generate_patients(30), model=[])
    assert (diagnosis.kind, diagnosis.regularizers) == ("adapts", [])


@pytest.mark.parametrize("is_classification", [False, True])
def test_next_step_runs_as_pasted(is_classification):
    if is_classification:
        predict, train, held_out = predict_from_memory, generate_fixed(), generate_new()
    else:
        predict = predict_for_known_patients
        train, held_out = generate_patients(0), generate_patients(30)
    episode = next(train)
    diagnosis = diagnose(predict, train, held_out, model=[])

    def train_fn(regularizer):
        model = regularizer.prepare_head(nn.Linear(3, WAYS), inner_lr=0.1)
        regularizer.transform_episode(*episode)
        model(torch.randn(2, 3))
        parameters = dict(model.named_parameters())
        learners = [{n: p + torch.randn_like(p) for n, p in parameters.items()} for _ in "ab"]
        regularizer(learners, initial=model)
        return 1.0

    episode_names = "support_x", "support_y", "query_x", "query_y"
    variables = dict(zip(episode_names, episode, strict=True)) | {
        "model": nn.ModuleDict({"head": nn.Linear(3, WAYS)}),
        "inner_lr": 0.1,
        "train": train_fn,
    }
    exec(diagnosis.next_step, variables)
    assert variables["regularizer"].name.startswith(diagnosis.regularizers[0])
    assert variables["trial"].best_score == 1


def test_held_out_tasks_are_measured_against_their_own_chance_score():
    small = generate_curves(lambda: draw_amplitude() / 2, float)
    diagnosis = diagnose(
        predict_by_least_squares, generate_curves(draw_amplitude, float), small, model=[]
    )
    assert diagnosis.held_out_guess < diagnosis.guess / 2 and diagnosis.kind == "adapts"


def test_the_score_rises_as_memorization_sets_in_and_training_is_undisturbed():
    def train(logs):
        torch.manual_seed(0)
        model, scores = nn.Sequential(nn.Linear(32, 64), nn.Dropout(0.1), nn.Linear(64, WAYS)), []
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for step, (_, _, query, y) in enumerate(generate_fixed()):
            optimizer.zero_grad()
            F.cross_entropy(model(query), y).backward()
            if logs and step in (0, 6, 59):
                with torch.inference_mode():
                    score = memorization_score(
                        lambda *t: model(t[2]), generate_fixed(), generate_new(), model=model
                    )
                scores.append(score)
            optimizer.step()
        return model[0].weight, scores

    weight, (first, second, last) = train(logs=True)
    assert abs(first) < 0.15 and first < second < last and last > 0.7
    assert torch.equal(weight, train(logs=False)[0])


@pytest.mark.parametrize(("case", "expected"), [("backbone", 1), ("shared", 0), ("random", 0)])
def test_the_score_counts_only_what_does_not_transfer_at_one_call_a_task(case, expected):
    predict, train, held_out, *_ = CASES[case]
    calls = []
    score = memorization_score(
        lambda *t: calls.append(t) or predict(*t), train(), held_out(), model=[]
    )
    assert score == pytest.approx(expected, abs=0.15) and len(calls) == 40


def test_the_notebook_table_has_every_score_and_keeps_text_as_text():
    diagnosis = replace(
        diagnose(predict_from_memory, generate_fixed(), generate_new(), model=[]), metric="<b>&"
    )
    html = diagnosis._repr_html_()
    assert "&lt;b&gt;&amp;" in html and "<b>" not in html
    assert all(f"{mean:.3f} ± {margin:.3f}" in html for mean, margin in diagnosis.scores.values())
    assert html.count("<tr>") == 1 + len(diagnosis.scores) + 2


def test_held_out_labels_that_fit_by_chance_are_no_prior():
    """A few held-out classes under fixed labels, two of which are predicted right by chance."""
    classes = CENTRES[[0, 1, 3, 4, 2]]
    diagnosis = diagnose(
        predict_from_memory, generate_fixed(), generate_episodes(lambda: classes, 0.3), model=[]
    )
    assert diagnosis.scores["held_out_swapped"].mean == pytest.approx(0.4)
    assert diagnosis.kind == "memorizes"


def test_noisy_held_out_scores_leave_the_question_open():
    diagnosis = diagnose(predict_from_memory, generate_fixed(), generate_new(), model=[])
    names = "held_out", "held_out_swapped"
    noisy = replace(diagnosis, scores=diagnosis.scores | dict.fromkeys(names, Estimate(0.4, 0.3)))
    assert noisy.kind == "memorizes or prior" and "more held-out episodes" in noisy.verdict
