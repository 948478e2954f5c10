"""The steps of a run, with their evaluations and checkpoints."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import mean

import torch
from transformers import PreTrainedModel

from tensorlift.errors import TensorliftError
from tensorlift.training.batches import Passes
from tensorlift.training.examples import Example, Note
from tensorlift.training.folder import Folder
from tensorlift.training.loss import summed_loss
from tensorlift.training.optimiser import Optimiser
from tensorlift.training.ranks import Ranks
from tensorlift.training.settings import Schedule

Record = dict[str, float]


@dataclass
class Loop:
    model: PreTrainedModel
    optimiser: Optimiser
    folder: Folder
    ranks: Ranks
    schedule: Schedule
    passes: Passes
    held_out: Sequence[Example]
    note: Note
    steps: int
    saved: int  # the step of the latest checkpoint
    latest: Record = field(default_factory=dict)

    def run(self, of_step: Callable[[int], list[Example]]) -> None:
        """Weights are saved only after the next step's loss has shown that they are sound."""
        if not self.saved:
            self._evaluate(0)
        recent: deque[float] = deque(maxlen=20)
        for step in range(self.saved + 1, self.steps + 1):
            started, examples = time.perf_counter(), of_step(step)
            loss, learnt = self._mean_loss(examples)
            norm = self.optimiser.reduce(learnt)
            self._check_finite(f"the loss of step {step}", loss)
            self._check_finite(f"the gradient of step {step}", norm)
            seconds = time.perf_counter() - started
            if (step - 1) % self.schedule.save_every == 0:
                self._save(step - 1)
            started, clip = time.perf_counter(), self.schedule.clip
            self.optimiser.step(step, self.schedule.rate(step), clip / norm if 0 < clip < norm else 1.0)
            seconds += time.perf_counter() - started
            speed = sum(len(example.ids) - 1 for example in examples) / seconds
            learning = {"step": step, "loss": loss, "grad_norm": norm, "lr": self.schedule.rate(step)}
            recent.append(seconds)
            said = f"loss {loss:.4f}  {speed:,.0f} tokens/s  {clock(round(mean(recent) * (self.steps - step)))} left"
            self._log(learning | {"seconds": seconds, "tokens_per_second": speed}, said)
        with torch.no_grad():
            self._check_finite("the last loss", self._mean_loss(of_step(self.steps + 1))[0])
        self._save(self.steps)

    def _mean_loss(self, examples: Sequence[Example]) -> tuple[float, int]:
        """Over all ranks, with the number of tokens that it is the mean of."""
        total = torch.tensor(sum(summed_loss(self.model, one) for one in self.passes(examples)), dtype=torch.float64)
        tokens = sum(int(example.learnt[1:].sum()) for example in examples)
        return self.ranks.sum(total).item() / tokens, tokens

    def _save(self, step: int) -> None:
        if step > self.saved:
            self._evaluate(step)
            self.optimiser.save(self.folder, step)
            self.saved = step

    @torch.no_grad()
    def _evaluate(self, step: int) -> None:
        if self.held_out:
            loss, _ = self._mean_loss(self.held_out)
            self._check_finite(f"the held-out loss after step {step}", loss)
            self._log({"step": step, "held_out_loss": loss}, f"held-out loss {loss:.4f}")

    def _check_finite(self, what: str, value: float) -> None:
        if not math.isfinite(value):
            kept = f"The checkpoint of step {self.saved} is kept" if self.saved else "There is no checkpoint yet"
            raise TensorliftError(f"{what} is {value}. {kept}; try --resume with a lower --lr")

    def _log(self, record: Record, said: str) -> None:
        self.latest |= record
        self.ranks.on_first(partial(self.folder.log, record))
        self.note(f"step {record['step']}/{self.steps}  {said}")


def clock(seconds: int) -> str:
    """A timedelta would overflow for a run that is meant to go on until it is interrupted."""
    return f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"
