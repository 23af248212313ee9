"""The peer of `export` and `import`: the csv and base64 loop of bottom-up-attention's users, on float16 files."""

import base64
import csv
import sys

import numpy as np

FIELDS = ["image_id", "image_w", "image_h", "num_boxes", "boxes", "features"]


def export(folder):
    boxes, features = np.load(f"{folder}/boxes.npy"), np.load(f"{folder}/features.npy", mmap_mode="r")
    with open(f"{folder}/plain.tsv", "w", newline="") as file:  # noqa: PTH123
        writer = csv.writer(file, delimiter="\t")
        for image, arrays in enumerate(zip(boxes, features)):
            cells = [base64.b64encode(values.astype(np.float32)).decode() for values in arrays]
            writer.writerow([image, 640, 480, len(arrays[0]), *cells])


def import_(folder):
    csv.field_size_limit(sys.maxsize)
    with open(f"{folder}/ours.tsv", newline="") as file, open(f"{folder}/plain.bin", "wb") as out:  # noqa: PTH123
        for row in csv.DictReader(file, FIELDS, delimiter="\t"):
            for name, dtype in (("boxes", np.float32), ("features", np.float16)):
                values = np.frombuffer(base64.b64decode(row[name]), np.float32).reshape(int(row["num_boxes"]), -1)
                out.write(values.astype(dtype))


if __name__ == "__main__":
    {"export": export, "import": import_}[sys.argv[1]](sys.argv[2])
