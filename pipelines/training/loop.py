"""The one training loop: steps, validation, checkpoints and logs."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence

import msgspec
import numpy as np
import torch
from torch import Tensor, distributed, nn

from roicache.runtime.errors import RoicacheError
from roicache.runtime.memory import return_freed_memory
from roicache.runtime.terminal import progress, say
from roicache.runtime.transfers import download

from ..settings import TrainSettings
from .bank import FeatureBank
from .compilation import compile_phase
from .devices import rank, world_size
from .phases import DivergedError, Logs, Phase, seeded
from .record import HistoryEntry
from .run import CHECKPOINT, HISTORY, MODEL, TENSORBOARD, Run
from .scalars import scalar_log

_LOG_ENTRIES, _MAX_STEPS_BETWEEN_LOGS = 50, 100


class _Progress(msgspec.Struct):
    processes: int
    phase: int = 0
    step: int = 0  # the next one
    best_score: float = -math.inf  # of this phase
    history: list[HistoryEntry] = []


class Trainer:
    def __init__(
        self, run: Run, model: nn.Module, phases: Sequence[Phase], settings: TrainSettings, bank: FeatureBank
    ) -> None:
        self.run, self.model, self.phases, self.settings, self.bank = run, model, phases, settings, bank
        self.progress = _Progress(world_size())
        self.best: dict[str, Tensor] = {}
        self._saved_at = time.monotonic()

    def train(self, finish: Callable[[FeatureBank], None] | None = None) -> None:
        """To the end, from the run's checkpoint if it has one. Each phase ends on its best validated weights."""
        if self.run.has(CHECKPOINT):
            self._restore()
        state = self.progress
        with self._log() as log:
            while state.phase < len(self.phases):
                self._train_phase(phase := self.phases[state.phase], log)
                if phase.validate:
                    self._go_back_to_best()
                state.phase, state.step = state.phase + 1, 0
        self.model.eval()
        if rank() == 0:
            if finish:
                finish(self.bank)
            self.run.write_json(HISTORY, state.history)
            self.run.write_tensors(MODEL, self.model.state_dict())
            (self.run.folder / CHECKPOINT).unlink(missing_ok=True)

    def _train_phase(self, phase: Phase, log: Callable[[HistoryEntry], None]) -> None:
        state, seed, device = self.progress, (self.settings.seed, self.progress.phase), self.bank.device
        phase = compile_phase(phase, self.settings, device)
        log_every = min(max(phase.steps // _LOG_ENTRIES, 1), _MAX_STEPS_BETWEEN_LOGS)
        recent: list[Logs] = []
        waited, since, detail = 0.0, time.monotonic(), ""
        if phase.validate and phase.validates_first and not state.step and rank() == 0:
            state.history.append({"phase": phase.name, "step": 0, "validation": self._validate(phase.validate)})
        self.model.train()
        with (
            contextlib.closing(phase.batches(state.step, seed, device)) as batches,
            progress(phase.name, phase.steps, "steps", state.step) as advance,
            seeded(0, device) as reseed,
        ):
            while state.step < phase.steps:
                asked = time.monotonic()
                batch = next(batches)
                waited += time.monotonic() - asked
                reseed(int(np.random.SeedSequence([*seed, state.step, rank()]).generate_state(1)[0]))
                recent.append(self._step(phase, batch))
                state.step += 1
                is_last = state.step == phase.steps
                validates = phase.validate is not None and (is_last or state.step % phase.validate_every == 0)
                if is_last or validates or state.step % log_every == 0:
                    entry: HistoryEntry = {"phase": phase.name, "step": state.step, **self._means(phase, recent)}
                    entry["data_wait"] = waited / (time.monotonic() - since)
                    if phase.validate and validates and rank() == 0:
                        entry["validation"] = self._validate(phase.validate)
                        detail = f"(validation {entry['validation']:.2f})"
                    state.history.append(entry)
                    log(entry)
                    if phase.check:
                        phase.check([entry for entry in state.history if entry["phase"] == phase.name])
                    if rank() == 0 and time.monotonic() - self._saved_at >= self.settings.checkpoint_seconds:
                        self._save()
                    recent, waited, since = [], 0.0, time.monotonic()
                advance(1, detail)

    def _step(self, phase: Phase, batch: object) -> Logs:
        """Kept features give way to a model that needs their memory."""
        try:
            return phase.run_step(batch, self.progress.step, self.settings.precision)
        except torch.OutOfMemoryError:
            if not self.bank.kept_bytes or world_size() > 1:
                raise RoicacheError(
                    "A training step does not fit in the device's memory. Use a smaller batch."
                ) from None
        say("The device's memory is short, so features are streamed from now on.")
        self.bank.release()
        self.model.zero_grad()
        return self._step(phase, batch)

    def _means(self, phase: Phase, recent: list[Logs]) -> dict[str, float]:
        """Values leave the device only here, so that no step waits for it."""
        (means,) = download(torch.stack([torch.stack([logs[k] for logs in recent]).float().mean() for k in recent[0]]))
        named = dict(zip(recent[0], means.tolist()))
        if not np.isfinite(means).all():
            raise DivergedError(f"{phase.name} diverged at step {self.progress.step}: {named}. Lower --learning-rate.")
        return named

    def _validate(self, validate: Callable[[], float]) -> float:
        self.model.eval()
        return_freed_memory()
        score = float(validate())
        return_freed_memory()
        self.model.train()
        if score >= self.progress.best_score:
            self.progress.best_score = score
            frozen = {name for name, weight in self.model.named_parameters() if not weight.requires_grad}
            self.best = {name: t.clone() for name, t in self.model.state_dict().items() if name not in frozen}
        return score

    def _go_back_to_best(self) -> None:
        self.model.load_state_dict(self.best, strict=False)
        self.best, self.progress.best_score = {}, -math.inf
        for tensor in self.model.state_dict().values() if world_size() > 1 else ():
            distributed.broadcast(tensor, 0)  # only the first process has validated

    def _save(self) -> None:
        tensors = {f"model/{name}": tensor for name, tensor in self.model.state_dict().items()}
        tensors |= {f"best/{name}": tensor for name, tensor in self.best.items()}
        for number, objective in enumerate(self.phases[self.progress.phase].objectives):
            for weight, slots in objective.optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer{number}/{weight}/{slot}": tensor for slot, tensor in slots.items()}
        self.run.write_tensors(CHECKPOINT, tensors, self.progress)
        self.run.write_json(HISTORY, self.progress.history)
        self._saved_at = time.monotonic()

    def _restore(self) -> None:
        tensors, saved = self.run.read_tensors(CHECKPOINT)

        def under(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): t.clone() for name, t in tensors.items() if name.startswith(prefix)}

        self.progress, self.best = msgspec.convert(saved, _Progress), under("best/")
        if self.progress.processes != world_size():
            raise RoicacheError(
                f"This run began with {self.progress.processes} processes. Use as many, or --overwrite."
            )
        # A checkpoint of run format 1 lacks the heads that later phases train.
        self.model.load_state_dict(self.model.state_dict() | under("model/"))
        phase = self.phases[self.progress.phase]
        for number, objective in enumerate(phase.objectives):
            slots: dict[int, dict[str, Tensor]] = {}
            for name, tensor in under(f"optimizer{number}/").items():
                weight, slot = name.split("/")
                slots.setdefault(int(weight), {})[slot] = tensor
            objective.optimizer.load_state_dict({**objective.optimizer.state_dict(), "state": slots})
        say(f"Resuming {phase.name} at step {self.progress.step}.")

    @contextlib.contextmanager
    def _log(self) -> Iterator[Callable[[HistoryEntry], None]]:
        if rank():
            yield lambda entry: None
            return
        with scalar_log(self.run.folder / TENSORBOARD) as write:
            yield lambda entry: write(
                int(entry["step"]),
                {f"{entry['phase']}/{k}": float(value) for k, value in entry.items() if k not in ("phase", "step")},
            )
