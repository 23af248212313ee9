"""`sweep`: variants of a model's settings, each trained over several seeds, and the best one by validation."""

import dataclasses
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import msgspec

from roicache.runtime.errors import InputError
from roicache.runtime.files import locked
from roicache.runtime.terminal import say

from ..settings import MAttNetSettings, RefCOCOEvalSettings, STAEvalSettings, STASettings, converted
from ..training.record import set_digests
from ..training.run import Run
from ..training.run_files import CONFIG, METRICS
from .comparing import Comparison, compare_groups
from .scored import ScoredRun

Settings = MAttNetSettings | STASettings
_STATE = "sweep.json"
WEAK_TWIN = "-weak"  # ends the name of a variant whose runs lie beside those of the one without it


class _State(msgspec.Struct):
    scored_on: dict[str, dict[str, str]]  # for each run, the digests of its cache's sets when it was scored


@dataclass
class Sweep:
    runs: dict[str, list[ScoredRun]]  # each variant's seeds

    def validation(self) -> dict[str, list[float]]:
        """The scores that chose each run's weights. No test split has a part in them."""
        scores = {name: [run.run.validation_score() for run in runs] for name, runs in self.runs.items()}
        return {name: [score for score in found if score is not None] for name, found in scores.items()}

    def pick(self) -> str:
        validation = self.validation()
        return max(validation, key=lambda name: statistics.mean(validation[name] or [float("-inf")]))

    def compare(self, first: str, metrics: Sequence[str] = ()) -> Comparison:
        """Against the variant `first`; by default in each split's leading metric alone."""
        leading = {(row["dataset"], row["split"]): row for row in reversed(self.runs[first][0].rows) if _leads(row)}
        chosen = metrics or [f"{row['setting']} {row['metric']}" for row in leading.values()]
        return compare_groups({first: self.runs[first]} | self.runs, chosen, examples=0)


def _leads(row: Mapping[str, object]) -> bool:
    return row["metric"] in ("accuracy", "R@50")


def mean_and_spread(values: Sequence[float]) -> str:
    spread = f" ± {statistics.stdev(values):.1f}" if len(set(values)) > 1 else ""
    return f"{statistics.mean(values):.1f}{spread}" if values else ""


def sweep(variants: Mapping[str, Settings], seeds: int, train: Callable[[Settings], object]) -> Sweep:
    """Each variant and seed is a run of its own in the variants' `run` folder, so an interrupted sweep goes on."""
    home = Run(next(iter(variants.values())).run)
    if home.has(CONFIG) or home.has(METRICS):
        raise InputError(f"{home.folder} is one run's folder. A sweep needs a --run of its own.")
    runs: dict[str, list[ScoredRun]] = {name: [] for name in variants}
    with locked(home.folder):
        state = home.read_json(_STATE, _State) if home.has(_STATE) else _State({})
        for number, (name, variant) in enumerate(variants.items(), 1):
            for seed in range(variant.seed, variant.seed + seeds):
                say(f"Variant {number} of {len(variants)}: {name}, seed {seed}")
                stem = name.removesuffix(WEAK_TWIN)
                place = f"{quote(stem, safe='=,+')}/seed-{seed}{name[len(stem) :]}"
                train(settings := dataclasses.replace(variant, run=str(Path(variant.run, place)), seed=seed))
                digests = set_digests((run := Run(settings.run)).open_cache(settings.cache))
                if not run.has(METRICS) or state.scored_on.get(place) != digests:
                    _evaluate(settings)
                    state.scored_on[place] = digests
                    home.write_json(_STATE, state)
                runs[name].append(ScoredRun(settings.run))
    return Sweep(runs)


def _evaluate(settings: Settings) -> None:
    from ..referring.evaluate import evaluate_refcoco
    from ..relations.evaluate import evaluate_sta

    if isinstance(settings, MAttNetSettings):
        evaluate_refcoco(dataclasses.replace(converted(settings, RefCOCOEvalSettings), dataset=None))
    else:
        evaluate_sta(converted(settings, STAEvalSettings))
