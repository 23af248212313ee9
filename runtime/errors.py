"""Errors that a user can act on. The command line prints their message without a traceback."""

import difflib
from collections.abc import Iterable


class RoicacheError(Exception):
    """Base of every error that is the input's fault or the machine's, not a bug."""


class InputError(RoicacheError):
    """A file, folder or setting is missing or malformed."""


class RecipeError(RoicacheError):
    """Features made in two different ways would be mixed."""


class DamagedCacheError(RoicacheError):
    """Something that the cache committed is missing or altered."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(path, problem)
        self.path, self.problem = path, problem

    def __str__(self) -> str:
        return f"The cache is damaged: {self.path} {self.problem}. Run `roicache verify --repair`."


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a mistyped name, with the closest known one."""
    known = list(known)
    close = difflib.get_close_matches(name.lower(), known, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return InputError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(known) or '(none)'}.")
