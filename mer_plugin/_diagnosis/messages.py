"""The text of a diagnosis: its table, its verdict and its next step."""

from mer_plugin._base import USAGE_LINES
from mer_plugin._diagnosis.rules import Kind

ROW_LABELS = {
    "before": "before adaptation",
    "after": "after adaptation",
    "swapped": "another task's support set",
    "relabelled": "relabelled episodes",
    "mean_swapped": "another task's mean input",
    "guess": "chance",
    "held_out": "held-out tasks",
    "held_out_swapped": "  another task's support set",
    "held_out_relabelled": "  relabelled episodes",
    "held_out_mean_swapped": "  another task's mean input",
    "held_out_guess": "  chance",
}

INDICATORS = {
    "relabelled": "it does worse on training tasks once their labels are permuted",
    "swapped": "it solves training tasks with another task's support set",
    "before": "it solves training tasks before it adapts",
    "mean_swapped": "it does worse once its inputs no longer reveal the training task",
}

_VERDICTS: dict[Kind, str] = {
    "memorizes": (
        "The model memorizes: {indicators}. That does not transfer to new tasks: it scores {gap}."
    ),
    "prior": (
        "No memorization found, but a prior that transfers to new tasks: {indicators}. The same "
        "holds on held-out tasks. It scores {gap}."
    ),
    "overfits": (
        "No memorization found, but ordinary overfitting: the model scores {gap}, and no probe "
        "traces that to ignoring the support set.{caveat}"
    ),
    "adapts": (
        "No memorization found, and the model adapts well: it scores {gap}, so these episodes "
        "show little or no loss.{caveat}"
    ),
    "untrained": (
        "No verdict, as the model has learned nothing yet: its {after:.3g} on training tasks is "
        "no better than the chance score ({guess:.3g}) or a random network."
    ),
    "memorizes or prior": (
        "The model memorizes, or has a useful prior: {indicators}. Without {missing_tasks}, it "
        "cannot be known which. If labels mean the same in new tasks, a regularizer can do harm."
    ),
    "adapts or overfits": (
        "No memorization found: the model's predictions follow its support set. Without held-out "
        "tasks, it cannot be known whether it overfits, or whether its features fit only the "
        "training classes."
    ),
}

_MONITOR = """\
from mer_plugin import memorization_score

print(memorization_score(predict, train, held_out, model=model))  # every few hundred steps"""
_HOLD_OUT = """\
# held_out has several hundred episodes of classes or tasks that training never saw.
print(diagnose(predict, train, held_out, model=model))"""
_NEXT_STEPS: dict[Kind, str] = {
    "memorizes": "# Add a regularizer, and train again.",
    "prior": "# Keep the labels and inputs as they are, since changing them removes the prior.",
    "overfits": """\
# Train on more varied tasks if you can. Keep the weights with the lowest validation loss:
if (loss := validate()) < best_loss:  # every few hundred steps, from best_loss = float("inf")
    best_loss = loss
    torch.save(model.state_dict(), "best.pt")""",
    "adapts": "# Nothing needs to change.",
    "untrained": (
        "# Check that predict adapts as training does. If a class is rare, pass ROC AUC as score.\n"
        "# Then continue training."
    ),
    "memorizes or prior": _HOLD_OUT,
    "adapts or overfits": _HOLD_OUT,
}
_TUNE = """\
from mer_plugin import create_regularizer, tune

# {purpose}
regularizer = create_regularizer({name!r}, problem_type={problem_type!r})
{usage}

# To compare, let train(regularizer) run your training and yield this score on validation tasks.
candidates = {candidates}
trial = tune(train, problem_type={problem_type!r}, maximize={maximize}, candidates=candidates)"""
_PURPOSES = {
    "mean-swap": ("transform_episode", "mean-swap removes from the inputs what reveals the task."),
    "normalized-head": ("prepare_head", "normalized-head suits a head that adapts by gradients."),
    "offset": ("transform_episode", "offset makes the model read its support set's targets."),
    "relative": ("forward", "relative penalizes what the initial head knows."),
}


def format_verdict(kind: Kind, indicators: list[str], means: dict[str, float], guess: float) -> str:
    evidence = ", and ".join(f"{INDICATORS[name]} ({means[name]:.3g})" for name in indicators)
    after, held_out = means["after"], means.get("held_out")
    return _VERDICTS[kind].format(
        after=after,
        guess=guess,
        indicators=evidence,
        gap=f"{held_out or 0:.3g} on held-out tasks, against {after:.3g} on training tasks",
        missing_tasks="held-out tasks" if held_out is None else "more held-out episodes",
        caveat=f" It does depend on its training tasks: {evidence}." if indicators else "",
    )


def format_next_step(kind: Kind, names: list[str], problem_type: str, *, maximize: bool) -> str:
    if not names:
        is_settled = kind in ("prior", "adapts", "untrained")
        return _NEXT_STEPS[kind] + f" To monitor memorization:\n{_MONITOR}" * is_settled
    method_name, purpose = _PURPOSES[names[0]]
    code = _TUNE.format(
        purpose=purpose,
        name=names[0],
        usage=USAGE_LINES[method_name],
        candidates=["plain", *names],
        problem_type=problem_type,
        maximize=maximize,
    )
    caveat = (
        "" if kind == "memorizes" else "\n# A regularizer may still help. Only validation tells."
    )
    return f"{_NEXT_STEPS[kind]}{caveat}\n{code}"
