"""The datasets' names, and their default folders. Imports nothing, so `--help` is quick."""

# Dataset -> family. A family shares its images, and so its default folders.
FAMILIES = {
    **dict.fromkeys(("refcoco", "refcoco+", "refcocog", "refcoco-google", "refcocog-google"), "refcoco"),
    **dict.fromkeys(("vg", "vg-vtranse", "vg150"), "vg"),
    **{name: name for name in ("vrd", "custom", "images")},
}


def default_data(dataset: str) -> str:
    return f"data/{FAMILIES[dataset]}"


def default_cache(dataset: str) -> str:
    return f"caches/{FAMILIES[dataset]}"
