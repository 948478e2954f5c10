"""Times transformers in eager mode, in whichever of bfloat16 and float32 is faster for each phase.

Without bfloat16 instructions, prefill is far faster in float32, but decode may still gain from half the bytes.
"""

import time

import torch
import transformers

DTYPES = ("bfloat16", "float32")
PROBE_TOKENS = {"prefill": 64, "decode": 6}


class Transformers:
    def __init__(self, model: str, threads: int, phases: list[str]) -> None:
        torch.set_num_threads(threads)
        transformers.logging.disable_progress_bar()
        self._model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="bfloat16")
        probes = {dtype: self._probe(dtype, phases) for dtype in DTYPES}
        self.dtypes = {phase: max(DTYPES, key=lambda dtype: probes[dtype][phase]) for phase in phases}

    def rates(self, tokens: dict[str, int]) -> dict[str, float]:
        """Tokens per second, by phase."""
        rates = {}
        for phase, count in tokens.items():
            self._cast(self.dtypes[phase])
            rates[phase] = self._rate(phase, count)
        return rates

    def _probe(self, dtype: str, phases: list[str]) -> dict[str, float]:
        self._cast(dtype)
        # The first passes in a type pay for set-up, and for reading the weights from disk.
        self._rate("prefill", 8)
        self._rate("decode", 2)
        return {phase: self._rate(phase, PROBE_TOKENS[phase]) for phase in phases}

    def _cast(self, dtype: str) -> None:
        # In place, since a copy in each type could push the other engines' weights out of memory.
        self._model.to(getattr(torch, dtype))

    @torch.inference_mode()
    def _rate(self, phase: str, count: int) -> float:
        ids = torch.randint(self._model.config.get_text_config().vocab_size, (1, count))
        pieces = ids.split(1, dim=1) if phase == "decode" else [ids]
        cache = None
        started = time.perf_counter()
        for piece in pieces:
            cache = self._model(piece, cache=cache, use_cache=True, logits_to_keep=1).cache
        return count / (time.perf_counter() - started)
