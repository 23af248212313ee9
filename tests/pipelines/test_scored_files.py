"""What `score-refcoco` and `score-relations` share."""

import json
from pathlib import Path

from support import edited_json, run_extract

from roicache.extract.datasets import read_dataset


def test_a_cache_that_is_a_trial_or_out_of_date_is_named_as_the_cause(cli, data):
    truth = read_dataset("refcoco", data)
    boxes = truth.objects.box[truth.expressions.object].tolist()
    rows = [{"sentence_id": str(name), "box": box} for name, box in zip(truth.expressions.id, boxes)]
    Path("answers.json").write_text(json.dumps(rows))
    command = "score-refcoco", "answers.json", "--cache", "c", "--json"
    run_extract(data, "c", {}, taps="none", limit=8)
    assert "refcoco is limited to 8 of 40 images" in cli(*command).err
    run_extract(data, "c", {}, taps="none")
    assert json.loads(cli(*command).out)[0]["value"] == 100
    with edited_json(data / "refcoco/instances.json") as coco:
        for annotation in coco["annotations"]:
            annotation["bbox"] = [0, 0, 2, 2]
    assert "have changed" in cli(*command).err
    run_extract(data, "c", {}, taps="none")
    assert json.loads(cli(*command).out)[0]["value"] == 0
