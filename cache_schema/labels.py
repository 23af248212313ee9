"""The one spelling of a label."""

import unicodedata


def clean_label(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).lower().split()).rstrip(" .")
