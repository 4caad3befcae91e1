"""Write docs/api.md from the docstrings. A test fails while that page is out of date."""

import re
from pathlib import Path

import griffe

ROOT = Path(__file__).parents[1]
HEADER = "# API\n\nThis page is generated from the docstrings by `python scripts/write_api.py`.\n"

# Each entry is a name below `mer_plugin`. A class is followed by the members to show, or by `*`.
SECTIONS = {
    "Regularizers": [
        "create_regularizer",
        "Regularizer prepare_head transform_episode forward name hyperparameters statistics",
        "regularizers.NormalizedHead prepare_head forward",
        "regularizers.MeanSwap",
        "regularizers.Shuffle",
        "regularizers.Offset",
        "regularizers.Composite",
        "MutualExclusivenessRegularizer forward selection statistics",
        "MERHook __call__ statistics train eval state_dict load_state_dict reset",
        "shared_answer_penalty",
        "shuffle_labels",
        "offset_labels",
    ],
    "Tuning": ["tune", "Trial *", "Run", "get_current_run", "report_score"],
    "Diagnosis": ["diagnose", "Diagnosis *", "memorization_score"],
    "Objectives": [
        *(f"objectives.{name}" for name in ("Relative", "HeadDecay", "Distance", "Ratio")),
        *(f"objectives.{name}" for name in ("Absolute", "Signed", "Squared")),
        "objectives.Objective forward",
        "objectives.Batch distances embedding_distances ratios mean_over_pairs spread",
    ],
    "Adapters": [
        *(
            f"adapters.{name}.MERHook"
            for name in ("learn2learn", "higher", "torchopt", "torchmeta")
        ),
        *(f"adapters.learn2learn.{name}" for name in ("FixedLabels", "task_embedding")),
        *(f"adapters.torchmeta.{name}" for name in ("patch", "fix_labels", "task_embeddings")),
        "adapters.lightning.MERLightningMAML",
        "adapters.lightning_tune.TuneCallback",
    ],
}


def format_signature(item: griffe.Object) -> str:
    if item.is_attribute:
        return ""
    parts = []
    for parameter in item.parameters:
        if parameter.kind is griffe.ParameterKind.keyword_only and "*" not in parts:
            parts.append("*")
        if parameter.kind is griffe.ParameterKind.var_keyword:
            parts.append(f"**{parameter.name}")
        elif parameter.kind is griffe.ParameterKind.var_positional:
            parts.append(f"*{parameter.name}")
        elif parameter.name not in ("self", "cls"):
            parts.append(parameter.name + (f"={parameter.default}" if parameter.default else ""))
    return f"({', '.join(parts)})" if parts or item.is_function else ""


def format_docstring(item: griffe.Object) -> str:
    paragraphs = []
    for section in item.docstring.parse("google", warnings=False) if item.docstring else []:
        if isinstance(section.value, list):
            names = (getattr(entry, "name", None) or entry.annotation for entry in section.value)
            texts = (" ".join(entry.description.split()) for entry in section.value)
            items = [f"- `{name}`: {text}" for name, text in zip(names, texts, strict=True)]
            paragraphs += [f"{section.kind.value.capitalize()}:", "\n".join(items)]
        else:
            paragraphs.append(getattr(section.value, "contents", section.value))
    # Only blocks marked `python` are run by the manual's tests.
    return re.sub(r"```python", "```py", "\n\n".join(paragraphs))


def create_page() -> str:
    package = griffe.load("mer_plugin", search_paths=[ROOT], allow_inspection=False)
    adapters = griffe.load("adapters", search_paths=[ROOT], allow_inspection=False)
    blocks = [HEADER]
    for title, entries in SECTIONS.items():
        blocks.append(f"## {title}\n")
        for path, *member_names in map(str.split, entries):
            is_adapter = path.startswith("adapters.")
            item = adapters[path.removeprefix("adapters.")] if is_adapter else package[path]
            blocks.append(f"### {path}\n\n`mer_plugin.{path}{format_signature(item)}`\n")
            blocks.append(f"{format_docstring(item)}\n")
            if member_names == ["*"]:
                member_names = [n for n, m in item.members.items() if m.docstring and n[0] != "_"]
            for member in (item.members[name] for name in member_names):
                signature = f"{item.name}.{member.name}{format_signature(member)}"
                blocks.append(f"**`{signature}`**\n\n{format_docstring(member)}\n")
    return "\n".join(blocks)


if __name__ == "__main__":
    (ROOT / "docs/api.md").write_text(create_page(), "utf-8")
