"""The steps of a run, with their evaluations and checkpoints."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from transformers import PreTrainedModel

from tensorlift.errors import TensorliftError
from tensorlift.training import checkpoints
from tensorlift.training.batches import Pass
from tensorlift.training.examples import Example
from tensorlift.training.folder import Folder
from tensorlift.training.loss import summed_loss
from tensorlift.training.optimiser import Optimiser
from tensorlift.training.ranks import Ranks
from tensorlift.training.settings import Schedule

Record = dict[str, float]
Passes = Callable[[Sequence[Example]], list[Pass]]


@dataclass
class Loop:
    model: PreTrainedModel
    optimiser: Optimiser
    folder: Folder
    ranks: Ranks
    schedule: Schedule
    passes: Passes
    show: Callable[[Record], None]
    saved: int  # the step of the latest checkpoint
    latest: Record = field(default_factory=dict)

    def run(self, steps: int, of_step: Callable[[int], list[Example]], held_out: Sequence[Example]) -> None:
        """Weights are saved only after the next step's loss has shown that they are sound."""
        if not self.saved:
            self._evaluate(0, held_out)
        for step in range(self.saved + 1, steps + 1):
            started, examples = time.perf_counter(), of_step(step)
            loss, learnt = self._mean_loss(examples)
            norm = self.optimiser.reduce(learnt)
            self._check_finite(f"the loss of step {step}", loss)
            self._check_finite(f"the gradient of step {step}", norm)
            seconds = time.perf_counter() - started
            if (step - 1) % self.schedule.save_every == 0:
                self._save(step - 1, held_out)
            started, clip = time.perf_counter(), self.schedule.clip
            self.optimiser.step(step, self.schedule.rate(step), clip / norm if 0 < clip < norm else 1.0)
            seconds += time.perf_counter() - started
            speed = sum(len(example.ids) - 1 for example in examples) / seconds
            learning = {"step": step, "loss": loss, "grad_norm": norm, "lr": self.schedule.rate(step)}
            self._log(learning | {"seconds": seconds, "tokens_per_second": speed})
        with torch.no_grad():
            self._check_finite("the last loss", self._mean_loss(of_step(steps + 1))[0])
        self._save(steps, held_out)

    def _mean_loss(self, examples: Sequence[Example]) -> tuple[float, int]:
        """Over all ranks, with the number of tokens that it is the mean of."""
        total = torch.tensor(sum(summed_loss(self.model, one) for one in self.passes(examples)), dtype=torch.float64)
        tokens = sum(int(example.learnt[1:].sum()) for example in examples)
        return self.ranks.sum(total).item() / tokens, tokens

    def _save(self, step: int, held_out: Sequence[Example]) -> None:
        if step > self.saved:
            self._evaluate(step, held_out)
            checkpoints.save(self.folder, step, self.optimiser, self.ranks)
            self.saved = step

    @torch.no_grad()
    def _evaluate(self, step: int, held_out: Sequence[Example]) -> None:
        if held_out:
            loss, _ = self._mean_loss(held_out)
            self._check_finite(f"the held-out loss after step {step}", loss)
            self._log({"step": step, "held_out_loss": loss})

    def _check_finite(self, what: str, value: float) -> None:
        if not math.isfinite(value):
            kept = f"The checkpoint of step {self.saved} is kept" if self.saved else "There is no checkpoint yet"
            raise TensorliftError(f"{what} is {value}. {kept}; try --resume with a lower --lr")

    def _log(self, record: Record) -> None:
        self.latest |= record
        self.ranks.on_first(partial(self.folder.log, record))
        self.show(record)
