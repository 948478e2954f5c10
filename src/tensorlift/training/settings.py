"""What a user chooses for a run."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec

from tensorlift.errors import BadValueError

PARTS = ("gate", "up", "down", "router", "attention", "other")
FIELDS = ("messages", "prompt", "completion", "text", "input", "history", "system", "tools")
MOST_RANK = 1024
MOST_BATCH = 1 << 20
MOST_EPOCHS = 1e9
FULL_LR = 1e-5


class TrainingRecipe(msgspec.Struct, frozen=True, kw_only=True):
    """What decides the trained tensors and the examples of each step. A resumed run must keep it."""

    full: bool = False
    train: tuple[str, ...] = ("attention", "down", "gate", "up")
    experts: tuple[int, ...] | None = None
    top_experts: int | None = None
    lora_rank: int = 8
    lora_alpha: float = 16.0
    batch_size: int = 8
    max_length: int = 1024
    held_out: float = 0.05
    seed: int = 0

    def __post_init__(self) -> None:
        if not self.train or not set(self.train) <= set(PARTS):
            raise BadValueError(f"--train takes some of {', '.join(PARTS)}, not {','.join(self.train)!r}")
        if "other" in self.train and not self.full:
            raise BadValueError("--train other needs --full: embeddings and norms have no low-rank form here")
        if self.experts is not None and self.top_experts is not None:
            raise BadValueError("give --experts or --top-experts, not both")
        if self.chooses_experts and not {"gate", "up", "down"} & set(self.train):
            raise BadValueError("a choice of experts needs gate, up or down in --train")
        check_range("--top-experts", 1 if self.top_experts is None else self.top_experts, 1)
        check_range("--lora-rank", self.lora_rank, 1, MOST_RANK)
        check_range("--lora-alpha", self.lora_alpha, 1e-6)
        check_range("--batch-size", self.batch_size, 1, MOST_BATCH)
        check_range("--max-length", self.max_length, 2)
        check_range("--held-out", self.held_out, 0, 0.9)
        check_range("--seed", self.seed, 0, 2**32 - 1)

    @property
    def chooses_experts(self) -> bool:
        return self.experts is not None or self.top_experts is not None

    @property
    def scale(self) -> float:
        return self.lora_alpha / self.lora_rank


class Schedule(msgspec.Struct, frozen=True, kw_only=True):
    """What a resumed run may change."""

    steps: int | None = None
    epochs: float = 3.0
    lr: float = 2e-4
    warmup: int = 0
    clip: float = 1.0
    save_every: int = 50
    pass_tokens: int = 1024
    packing: bool = True
    ownership: tuple[int, ...] | None = None
    # These say where the model and the data are found. Digests check what is found there.
    revision: str | None = None
    columns: dict[str, str] = {}  # by field

    def __post_init__(self) -> None:
        if unknown := sorted(self.columns.keys() - set(FIELDS)):
            raise BadValueError(f"--columns names the columns for {', '.join(FIELDS)}, and not for {unknown[0]!r}")
        check_range("--steps", 1 if self.steps is None else self.steps, 1)
        check_range("--epochs", self.epochs, 1e-6, MOST_EPOCHS)
        for name in ("lr", "warmup", "clip"):
            check_range(f"--{name}", getattr(self, name), 0)
        check_range("--save-every", self.save_every, 1)
        check_range("--pass-tokens", self.pass_tokens, 1)

    def rate(self, step: int) -> float:
        """Constant after the warm-up, so that a run can be made longer without changing its past."""
        return self.lr * min(1.0, step / max(1, self.warmup))


def chosen(
    given: Mapping[str, Any], earlier: tuple[TrainingRecipe, Schedule] | None = None
) -> tuple[TrainingRecipe, Schedule]:
    """An option that is not given keeps its value from the run to resume, or else has its default."""
    values: dict[str, Any] = {"train": tuple(sorted(PARTS)), "lr": FULL_LR} if given.get("full") else {}
    if earlier:
        values = msgspec.structs.asdict(earlier[0]) | msgspec.structs.asdict(earlier[1])
        values |= {"ownership": None} | ({"steps": None} if "epochs" in given else {})
    elif "lora_rank" in given:
        values["lora_alpha"] = 2.0 * given["lora_rank"]
    values |= given
    recipe = {name: values[name] for name in TrainingRecipe.__struct_fields__ if name in values}
    schedule = {name: values[name] for name in Schedule.__struct_fields__ if name in values}
    return TrainingRecipe(**recipe), Schedule(**schedule)


def check_range(name: str, value: float, least: float, most: float = math.inf) -> None:
    if not (least <= value <= most and value != math.inf):
        limits = f"at least {least}, and finite" if most == math.inf else f"from {least} to {most}"
        raise BadValueError(f"{name} must be {limits}, not {value}")
