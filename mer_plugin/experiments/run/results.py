"""A comparison's result file."""

import json
import math
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mer_plugin._files import write_atomically
from mer_plugin._labels import ProblemType
from mer_plugin.experiments.errors import InputError

VERSION = 2

Score = float | None
"""A mean over episodes. None stands for NaN or infinity, which JSON lacks."""


def to_json_score(value: float) -> Score:
    return round(value, 6) if math.isfinite(value) else None


def migrate_label(text: str) -> str:
    """Format 1 gave `distance` and `ratio` an eta that they ignore, in labels and file names."""
    return re.sub(
        r"((?:^|\+)(?:distance|ratio)(?:-data)?.weight.[^:_]+)[:_]eta[=_]1(?![\d.e])", r"\1", text
    )


@dataclass
class Run:
    """One method with one seed. Test scores are keyed by the number of inner steps."""

    method: str
    seed: int
    steps: int
    validation: Score
    test: dict[str, Score]
    test_margin: dict[str, Score]
    curve: list[tuple[int, Score]]
    diagnosis: dict[str, Score]
    memorizes: bool | None
    version: int = 1  # the method's; format 1 recorded none
    selected: str | None = None  # for `tune`: the regularizer that it selected
    search_cost: float | None = None  # for `tune`: its training steps, over those of one run


@dataclass
class Results:
    task: str
    description: str
    metric: str
    recipe: dict[str, Any]
    data_checksum: float  # of some training episodes
    hardware: str
    support_mean: Score = None  # the test score of the constant predictor
    data_digest: str = ""  # of all the data as read; format 1 had none
    chosen: dict[str, str] = field(default_factory=dict)  # the table's methods and their sources
    runs: list[Run] = field(default_factory=list)
    target_name: str | None = None  # of a table's standardized target
    target_std: float | None = None
    has_one_test_task: bool = False

    @property
    def is_classification(self) -> bool:
        return self.metric != "MSE"

    @property
    def problem_type(self) -> ProblemType:
        return "classification" if self.is_classification else "regression"

    def save(self, path: Path) -> None:
        fields = {"version": VERSION, **asdict(self)}
        runs = ",\n  ".join(json.dumps(run) for run in fields.pop("runs"))
        header = json.dumps(fields, indent=1).removesuffix("\n}")
        write_atomically(path, f'{header},\n "runs": [\n  {runs}\n ]\n}}\n'.encode())

    def has_data_of(self, other: "Results") -> bool:
        """Without a digest, compare a training sample and the constant predictor's score."""
        is_equal = (self.task, self.description) == (other.task, other.description)
        is_equal &= math.isclose(self.data_checksum, other.data_checksum, rel_tol=1e-6)
        if self.data_digest:
            return is_equal and self.data_digest == other.data_digest
        if self.support_mean is None or self.recipe.get("episodes") != other.recipe["episodes"]:
            return is_equal
        return is_equal and math.isclose(self.support_mean, other.support_mean or 0, abs_tol=1e-5)

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            fields = json.loads(path.read_text(encoding="utf-8-sig"))
            version = fields.pop("version")
            if version in (1, VERSION):
                runs = [
                    Run(**run | {"method": migrate_label(run["method"])}) for run in fields["runs"]
                ]
                chosen = {migrate_label(name): source for name, source in fields["chosen"].items()}
                return cls(**fields | {"runs": runs, "chosen": chosen})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{path} is not a result file ({error!r}). Choose another --out."
            ) from error
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade mer-plugin, or choose another --out."
        )
