"""`fit` and `evaluate`: the way from any model to a run's folder, for the built-in ones and for a user's own."""

import dataclasses
import functools
import hashlib
import os
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar, cast, get_args

import msgspec
import torch
from torch import Tensor, nn

from roicache.runtime.device import announce, autocast, choose_device, computing_on, mixed_precision
from roicache.runtime.errors import InputError, unknown_name
from roicache.runtime.terminal import say

from ..results.metrics import Row
from ..settings.common import FitSettings, Precision, TrainSettings
from .bank import FeatureBank
from .devices import leader_only, process_group, rank, world_size
from .loop import Trainer
from .phases import Logs, Objective, Phase, epoch_order
from .record import CUSTOM, RunRecord, unfitted
from .run import Run
from .task import TaskData

Batch = TypeVar("Batch")
Output = TypeVar("Output")
_PASSES, _MIN_STEPS, _VALIDATIONS = 10, 100, 10
_FIT_OPTIONS = (
    "run steps batch_size learning_rate weight_decay seed device precision compile overwrite checkpoint_seconds"
)
_DATA_OPTIONS = "split taps boxes min_score unrelated max_detections categories predicates"


@dataclass(kw_only=True)
class Schedule:
    steps: int
    batch_size: int  # items a step in each process, drawn in shuffled passes
    rate: Callable[[int], float]
    optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer] = dataclasses.field(
        default_factory=lambda: functools.partial(torch.optim.AdamW, fused=True)
    )
    clip: float | None = None  # of each gradient's value
    trained: Sequence[nn.Module] | None = None  # default: the whole module
    validate_every: int | None = None
    name: str = "training"


def fit(
    module: nn.Module,
    loss: Callable[[Output, Batch], Tensor | Logs],
    data: TaskData[Batch],
    settings: TrainSettings | None = None,
    *,
    schedule: Schedule | None = None,
    model: str = CUSTOM,
    details: msgspec.Struct | None = None,
    forward: Callable[[Batch], Output] | None = None,
    phases: Callable[[Phase[Batch], FeatureBank], Sequence[Phase]] | None = None,
    finish: Callable[[FeatureBank], None] | None = None,
    **options: object,
) -> Run:
    """Train `module` on `loss(module(batch), batch)`, or resume that. It ends with its best validated weights.

    `options` are run, steps, batch_size, learning_rate, weight_decay, seed, device, precision, compile, overwrite and
    checkpoint_seconds. A built-in model brings its `settings` instead, with the `details` that rebuild it; `phases`
    puts others around the main one, and `finish` sees the final weights before they are saved.
    """
    if not len(data):
        raise InputError("There is nothing to train on: the data has no items.")
    if settings is None:
        settings = dataclasses.replace(_own_settings(options, module, loss), selection=_selection(data))
    run, device = Run(settings.run), choose_device(settings.device)
    inputs, values = msgspec.structs.asdict(data.inputs()), dataclasses.asdict(settings)
    record = RunRecord(**inputs, model=model, task=data.task, settings=values)
    defaults = dataclasses.asdict(type(settings)(preset=settings.preset))
    compared = {name: value for name, value in defaults.items() if name not in settings.INCIDENTAL}
    holding = run.training(record, msgspec.to_builtins(details) if details else {}, compared, settings.overwrite)
    with computing_on(device), process_group(device), leader_only(holding):
        module.to(device)
        if run.is_finished:
            say(f"{run.folder} is already trained with these settings. --overwrite trains it again.")
            if model == CUSTOM:
                run.load_weights(module)
            return run
        settings = dataclasses.replace(settings, precision=_precision(settings.precision, model, device))
        announce("Training", device, mixed_precision(device, settings.precision))
        bank = FeatureBank(data.cache, device, data.region_count)
        main = main_phase(module, loss, data, bank, settings, schedule or _own_schedule(settings, len(data)), forward)
        Trainer(run, module, phases(main, bank) if phases else [main], settings, bank).train(finish)
    return run


def main_phase(
    module: nn.Module,
    loss: Callable[[Output, Batch], Tensor | Logs],
    data: TaskData[Batch],
    bank: FeatureBank,
    settings: TrainSettings,
    schedule: Schedule,
    forward: Callable[[Batch], Output] | None = None,
) -> Phase[Batch]:
    predict, size, seed = forward or module, schedule.batch_size, [settings.seed]

    def logs(batch: Batch) -> Logs:
        found = loss(predict(batch), batch)
        return dict(found) if isinstance(found, Mapping) else {"loss": found}

    objective = Objective(schedule.trained or [module], logs, schedule.optimizer, schedule.rate, schedule.clip)
    return Phase(
        name=schedule.name,
        steps=schedule.steps,
        load=lambda number, random: data.batch(epoch_order(len(data), number * size, size, seed), bank, random),
        objectives=[objective],
        update=objective.update,
        padding=data.padding,
        validate=lambda: data.validate(inference(predict, bank.device, settings.precision), bank),
        validate_every=schedule.validate_every or max(schedule.steps // _VALIDATIONS, 1),
    )


def evaluate(
    fn: Callable[[Batch], object],
    data: TaskData[Batch],
    run: str | os.PathLike[str] | None = None,
    *,
    device: str | torch.device = "auto",
    precision: str = "auto",
    model: str = CUSTOM,
    forward: Callable[[Batch], object] | None = None,
) -> list[Row]:
    """Score a module, or any function of a batch, beside the baselines. With `run`, the results are saved there.

    Give the run that `fit` returned: it knows which images the model was trained on.
    """
    if rank():
        return []  # under torchrun, the first process scores
    folder, chosen = None if run is None else Run(run), choose_device(device)
    if folder:
        folder.require_writable(model)
    trained = folder.record if folder and folder.is_finished else None
    if folder and trained:
        if trained.task != data.task:
            raise InputError(f"{folder} was trained on {trained.task}, and its results would be replaced.")
        folder.require_features(data.cache.recipes, f"the cache {data.cache.url}")
    precision = _precision(precision, model, chosen)
    announce("Scoring", chosen, mixed_precision(chosen, precision))
    was_training = isinstance(fn, nn.Module) and fn.training
    with computing_on(chosen):
        if isinstance(fn, nn.Module):
            fn.to(chosen).eval()
        evaluation = data.score(inference(forward or fn, chosen, precision), FeatureBank(data.cache, chosen), trained)
        if folder:
            for row in evaluation.rows if (notes := folder.training_notes(data.cache)) else ():
                row["notes"] = [*row.get("notes", ()), *notes]
            folder.save_results(evaluation, None if trained else unfitted(data.task, data.inputs(), model))
    if isinstance(fn, nn.Module):
        fn.train(was_training)
    return evaluation.rows


def inference(fn: Callable[[Batch], Output], device: torch.device, precision: str) -> Callable[[Batch], Output]:
    def answer(batch: Batch) -> Output:
        with torch.no_grad(), autocast(device, precision):
            return fn(batch)

    return answer


def _precision(asked: str, model: str, device: torch.device) -> Precision:
    """A CPU compiles a bf16 kernel for each new shape, so a small model on uneven batches is faster in fp32."""
    if asked not in get_args(Precision):
        raise unknown_name("precision", asked, get_args(Precision))
    return "fp32" if (asked, model, device.type) == ("auto", CUSTOM, "cpu") else cast(Precision, asked)


def _own_settings(options: dict[str, object], module: nn.Module, loss: object) -> FitSettings:
    for name in options.keys() - set(_FIT_OPTIONS.split()):
        raise unknown_name("option of fit", name, _FIT_OPTIONS.split())
    plain = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in options.items()}
    plain["device"] = str(options.get("device", "auto"))
    kinds = dict.fromkeys(type(part) for part in module.modules() if not type(part).__module__.startswith("torch."))
    functions = [loss, *(value for kind in kinds for value in vars(kind).values())]
    code = hashlib.sha256(repr([repr(module), *(_text(getattr(f, "__code__", None)) for f in functions)]).encode())
    try:
        return msgspec.convert({**plain, "code": code.hexdigest()[:8]}, FitSettings)
    except msgspec.ValidationError as error:
        raise InputError(f"An option of fit is wrong: {error}.") from None


def _selection(data: TaskData[Batch]) -> str:
    """The run's record names the sets; this tells apart two uses of the same ones."""
    options = [getattr(data, name, None) for name in _DATA_OPTIONS.split()]
    described = [data.inputs().training_images, len(data), data.region_count, options]
    return hashlib.sha256(repr(described).encode()).hexdigest()[:8]


def _text(code: object) -> object:
    """What a function does, without where it lies."""
    if isinstance(code, types.CodeType):
        return code.co_code, code.co_names, [_text(constant) for constant in code.co_consts]
    return sorted(map(repr, code)) if isinstance(code, frozenset) else code


def _own_schedule(settings: TrainSettings, items: int) -> Schedule:
    """AdamW for ten passes, at a rate that falls linearly to zero."""
    assert isinstance(settings, FitSettings)  # the built-in models bring their schedules
    steps = settings.steps or max(_PASSES * items // (settings.batch_size * world_size()), _MIN_STEPS)
    return Schedule(
        steps=steps,
        batch_size=settings.batch_size,
        rate=lambda step: settings.learning_rate * (1 - step / steps),
        optimizer=functools.partial(torch.optim.AdamW, weight_decay=settings.weight_decay, fused=True),
    )
