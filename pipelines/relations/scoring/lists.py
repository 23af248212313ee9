"""The ranked lists that the protocols make of a task's pairs, and the metrics that are read from each."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from roicache.pipelines.results.protocols import SCENE_GRAPH

Task = Literal["annotated", "predcls", "sgcls", "moved", "detected"]
_ALL = 1 << 30


@dataclass(frozen=True)
class Ranking:
    """One way to list an image's triplets, and the metrics that are read from that list."""

    setting: str
    suffix: str
    k: int  # predicates a pair
    kinds: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.setting + self.suffix

    def metrics(self) -> Iterator[tuple[str, str]]:
        """Settings and metrics. Zero-shot recall on annotated pairs is a setting of its own."""
        for kind in self.kinds:
            setting, kind = ("zero-shot", "R") if (self.setting, kind) == ("annotated", "zR") else (self.setting, kind)
            for cutoff in (20, 50, 100) if setting in SCENE_GRAPH else (50, 100):
                yield setting, f"{kind}@{cutoff}{self.suffix}"


def _scene_graph(setting: str) -> list[Ranking]:
    kinds = ("R", "mR", "zR")
    return [Ranking(setting, "", 1, kinds), Ranking(setting, " (no graph constraint)", _ALL, kinds)]


RANKINGS: dict[Task, list[Ranking]] = {
    "annotated": [
        Ranking("annotated", "", 1, ("R", "mR", "zR")),
        *(Ranking("annotated", f" (k={k})", k, ("R", "zR")) for k in (10, 70)),
        Ranking("annotated", " (all predicates)", _ALL, ("R", "zR")),
    ],
    "predcls": _scene_graph("predcls"),
    "sgcls": _scene_graph("sgcls"),
    "moved": [Ranking("detected", "", 1, ("R",))],
    "detected": [
        *(Ranking("detected", f" (all pairs{f', k={k}' * (k > 1)})", k, ("R", "zR")) for k in (1, 10, 70)),
        *(Ranking("phrase", f" (k={k})" * (k > 1), k, ("R", "zR")) for k in (1, 10, 70)),
        *_scene_graph("sgdet"),
    ],
}
