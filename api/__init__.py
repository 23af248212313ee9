"""roicache's public names. Each is imported on first use, so that `import roicache` is quick."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from roicache.cache_schema import Cache, Recipe, RoicacheError, region_ids, write_features
    from roicache.cache_schema.annotations import AnnotationSet, Expressions, Images, Objects, Relationships
    from roicache.pipelines.photo import Predictor, RegionSearch
    from roicache.pipelines.referring.data import ReferringBatch, ReferringData, referring_loss
    from roicache.pipelines.relations.batches import RelationBatch, RelationScores, relation_loss
    from roicache.pipelines.relations.data import RelationData
    from roicache.pipelines.relations.relater import Relater
    from roicache.pipelines.results.comparing import compare
    from roicache.pipelines.results.metrics import format_results
    from roicache.pipelines.torch_data import RegionDataset
    from roicache.pipelines.training.fitting import evaluate, fit
    from roicache.pipelines.training.run import Run

_HOMES = {
    "cache_schema": "Cache Recipe RoicacheError region_ids write_features",
    "cache_schema.annotations": "AnnotationSet Expressions Images Objects Relationships",
    "pipelines.photo": "Predictor RegionSearch",
    "pipelines.referring.data": "ReferringBatch ReferringData referring_loss",
    "pipelines.relations.batches": "RelationBatch RelationScores relation_loss",
    "pipelines.relations.data": "RelationData",
    "pipelines.relations.relater": "Relater",
    "pipelines.results.comparing": "compare",
    "pipelines.results.metrics": "format_results",
    "pipelines.torch_data": "RegionDataset",
    "pipelines.training.fitting": "evaluate fit",
    "pipelines.training.run": "Run",
}
_MODULES = {name: f"roicache.{module}" for module, names in _HOMES.items() for name in names.split()}
__all__ = list(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'roicache' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
