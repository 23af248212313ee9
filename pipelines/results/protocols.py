"""The names of the protocols that results follow, and a sentence on each. docs/protocols.md has their rules."""

import re

_POOLED = "hits pooled over images"
_AVERAGED = "recall averaged over images; one predicate a pair, unless it says no graph constraint"
# Setting -> name and rule. `detected` has two protocols for relationships, which its metrics tell apart.
_RELATIONSHIPS = {
    "annotated": ("VRD predicate detection", f"annotated pairs with their classes, k predicates each; {_POOLED}"),
    "moved": ("moved pairs", f"annotated pairs and classes, each box moved onto its detection; {_POOLED}"),
    "detected": ("VRD relationship detection", f"all pairs of detections, both IoUs at least 0.5; {_POOLED}"),
    "phrase": ("VRD phrase detection", f"all pairs of detections, the union box's IoU at least 0.5; {_POOLED}"),
    "predcls": ("Scene-Graph-Benchmark PredCls", f"all pairs of annotated boxes with their classes; {_AVERAGED}"),
    "sgcls": ("Scene-Graph-Benchmark SGCls", f"all pairs of annotated boxes, classes predicted; {_AVERAGED}"),
    "sgdet": ("Scene-Graph-Benchmark SGDet", f"all pairs of detections; {_AVERAGED}"),
}
_EXPRESSIONS = {
    "annotated": ("comprehension on annotated boxes", "the annotated target itself must be picked"),
    "detected": ("comprehension at IoU 0.5", "the answer's box must overlap the target's with an IoU of at least 0.5"),
    "masks": ("referring segmentation", "Pr@X counts sentences with a mask IoU of at least X; oIoU pools the pixels"),
}
_COCO = ("COCO detection", "pycocotools' average precision")
RULES = dict([*_RELATIONSHIPS.values(), *_EXPRESSIONS.values(), _COCO])
SCENE_GRAPH = ("predcls", "sgcls", "sgdet")
MOVED_PAIRS = _RELATIONSHIPS["moved"][0]


def protocol_of(setting: str, metric: str) -> str:
    if " AP" in metric:
        return _COCO[0]
    if "R@" not in metric:
        return _EXPRESSIONS.get(setting, (setting,))[0]
    if setting in SCENE_GRAPH:
        return _RELATIONSHIPS[setting][0]
    if setting == "detected" and "all pairs" not in metric:
        return MOVED_PAIRS
    stated = re.search(r"k=\d+|all predicates", metric)
    return f"{_RELATIONSHIPS.get(setting, _RELATIONSHIPS['annotated'])[0]}, {stated[0] if stated else 'k=1'}"
