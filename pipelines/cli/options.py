"""Turns a settings dataclass into flags and config-file keys."""

import dataclasses
import functools
import json
import math
import tomllib
import types
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Literal, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., object])
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")


class _FiniteRange(click.FloatRange):
    def convert(self, value: float, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number = super().convert(value, param, ctx)
        return number if math.isfinite(number) else self.fail(f"{value} is not a finite number.", param, ctx)


def _option(field: dataclasses.Field[object], default: object) -> Callable[[Command], Command]:
    kind: object = field.type
    if isinstance(kind, types.UnionType):
        kind = typing.get_args(kind)[0]
    flag, bounds = "--" + field.name.replace("_", "-"), (field.metadata["minimum"], field.metadata["maximum"])
    common = {"default": default, "help": field.metadata["help"], "show_default": True}
    if kind is bool:
        return click.option(flag if default is False else f"{flag}/--no-{flag[2:]}", is_flag=True, **common)
    if typing.get_origin(kind) is Literal:
        return click.option(flag, type=click.Choice(typing.get_args(kind), case_sensitive=False), **common)
    if kind in (int, float):
        return click.option(
            flag, type=(click.IntRange if kind is int else _FiniteRange)(*bounds), metavar="N", **common
        )
    return click.option(flag, multiple=typing.get_origin(kind) is tuple, **common)


def _load_config(context: click.Context, parameter: click.Parameter, path: Path | None) -> None:
    if path is None:
        return
    from roicache.runtime.errors import unknown_name

    try:
        text = path.read_text("utf-8-sig")
        values = json.loads(text) if path.suffix.lower() == ".json" else tomllib.loads(text)
        # A run's own config.json works too. Its permission to overwrite was for that time only.
        values = values["settings"] | {"overwrite": False} if "settings" in values else values
        context.default_map = {key.replace("-", "_"): value for key, value in values.items() if value is not None}
    except (ValueError, TypeError, AttributeError) as error:
        raise click.BadParameter(f"{path} is not a table of settings in TOML or JSON: {error}") from None
    known = {option.name: option for option in context.command.params if option.name and option.name != "config"}
    for key, value in context.default_map.items():
        if key not in known:
            raise unknown_name(f"setting in {path}", key, known)
        # As text, so that a value from the file is checked exactly as a flag's would be.
        texts = [str(item) for item in (value if isinstance(value, list) else [value])]
        context.default_map[key] = texts if known[key].multiple else ",".join(texts)


def settings_options(kind: type, **defaults: object) -> Callable[[Callable[..., object]], Callable[..., object]]:
    """The command gets one `kind` as its first argument. Flags win over the config file, and that over defaults."""
    fields = dataclasses.fields(kind)

    def decorate(command: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(command)
        def run(**values: object) -> object:
            return command(kind(**{field.name: values.pop(field.name) for field in fields}), **values)

        decorated: Callable[..., object] = click.option(
            "--config",
            type=click.Path(exists=True, dir_okay=False, path_type=Path),
            is_eager=True,
            expose_value=False,
            callback=_load_config,
            help="A TOML or JSON file of these settings.",
        )(run)
        for field in reversed(fields):
            decorated = _option(field, defaults.get(field.name, field.default))(decorated)
        return decorated

    return decorate


def examples(*lines: str) -> str:
    """An epilog that click does not rewrap."""
    return "\b\nExamples:\n" + "\n".join(f"  roicache {line}" for line in lines)


def show(as_json: bool, value: object, text: Callable[[], str]) -> None:
    from roicache.runtime.terminal import printable

    click.echo(json.dumps(value, indent=1) if as_json else printable(text()))


def moved_detector_options(command: Command) -> Command:
    command = click.option("--weights", help="Where the detector's weights are now, if they have moved.")(command)
    return click.option("--detector", help="The detector's config, needed only if it has parts of your own.")(command)
