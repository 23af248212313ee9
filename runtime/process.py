"""Whether this process is roicache's own command line, or a user's program that calls the library."""

_is_command_line = False


def mark_command_line() -> None:
    global _is_command_line
    _is_command_line = True


def is_command_line() -> bool:
    return _is_command_line
