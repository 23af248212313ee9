"""Figures that the papers' authors published for the full datasets. We did not measure them."""

_SPLITS = [f"{name} {split}" for name in ("RefCOCO", "RefCOCO+") for split in ("val", "testA", "testB")]

# Each table's first line is its header.
PUBLISHED = {
    "mattnet": (
        "MAttNet's released models (Yu et al., 2018): ResNet-101 Mask R-CNN, full datasets",
        [
            ["", *_SPLITS, "RefCOCOg val", "RefCOCOg test"],
            ["annotated accuracy", "85.57", "85.95", "84.36", "71.71", "74.28", "66.27", "78.96", "78.51"],
            ["detected accuracy", "76.65", "81.14", "69.99", "65.33", "71.62", "56.02", "66.58", "67.27"],
            ["masks Pr@0.5", "75.16", "79.55", "68.87", "64.11", "70.12", "54.82", "64.48", "65.60"],
            ["masks oIoU", "56.51", "62.37", "51.70", "46.67", "52.39", "40.08", "47.64", "48.61"],
        ],
    ),
    "sta": (
        "Shuffle-Then-Assemble's Tables 1 and 2 (Yang et al., 2018): R@50, VGG16 Faster R-CNN, full datasets",
        [
            [
                "",
                *(
                    f"{name} {setting}"
                    for setting in ("annotated", "detected", "weak", "zero-shot")
                    for name in ("VRD", "VG")
                ),
            ],
            ["Base", "39.25", "52.48", "37.83", "50.12", "29.36", "45.78", "14.10", "11.04"],
            ["Base+OA", "43.29", "58.35", "40.78", "57.03", "31.47", "47.46", "16.53", "13.09"],
            ["STA w/o FT", "44.30", "58.14", "41.12", "56.88", "32.84", "47.23", "18.24", "13.72"],
            ["STA w/o Res", "46.83", "62.08", "44.85", "61.12", "35.10", "50.89", "19.01", "18.03"],
            ["STA", "48.03", "62.71", "45.65", "61.27", "35.89", "51.73", "20.57", "18.90"],
        ],
    ),
}
