"""Run folders with given results, as `evaluate` leaves them."""

import numpy as np

from roicache.pipelines.results.metrics import rate
from roicache.pipelines.training.record import Evaluation, describe_inputs, unfitted
from roicache.pipelines.training.run import Run


def grounding_run(folder, correct, seed=None, sentence="thing {}", order=slice(None), line=None, **settings):
    """Two sentences an image. With a `seed`, it counts as trained."""
    correct = np.array(correct, bool)
    lines = [
        {
            "dataset": "refcoco",
            "split": "val",
            "setting": "annotated",
            "image_id": str(number // 2),
            "sentence_id": number,
            "sentence": sentence.format(number),
            "category": ("cat", "dog")[number % 2],
            "target_box": [0, 0, 10 + number, 10 + number],
            "correct": bool(is_right),
            "box": [0, 0, 9, 9],
            **(line or {}),
        }
        for number, is_right in enumerate(correct)
    ]
    rows = [rate("accuracy", correct, np.arange(len(correct)) // 2, dataset="refcoco", split="val")]
    record = unfitted("expressions", describe_inputs(None, [], []), "custom", settings | {"seed": seed})
    (run := Run(folder)).save_results(Evaluation(rows, lines[order]), record)
    if seed is not None:
        from safetensors.numpy import save_file

        save_file({"weight": np.zeros(2)}, run.folder / "model.safetensors", {"roicache": "null"})
    return folder
