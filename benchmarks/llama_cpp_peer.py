"""Drives a native build of llama.cpp, in the build/bin folder of its source tree."""

import json
import subprocess
import sys
import time
from pathlib import Path

from tensorlift.checkpoint.source import locate

TYPES = {"auto": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
WARM_UP_TOKENS = 16
SHORT_CONTEXT = 512


def _run(*command: object) -> bytes:
    result = subprocess.run(list(map(str, command)), capture_output=True)
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stderr.decode(errors='replace')[-2000:]}")
    return result.stdout


class LlamaCpp:
    def __init__(self, bench: Path) -> None:
        self._bench = bench.absolute()

    def gguf(self, model: str, weights: str) -> Path:
        """Made once, and kept beside llama-bench under the model's name. Delete it if the model changes."""
        folder, path = locate(model).folder, self._bench.with_name(f"{Path(model).name}-{TYPES[weights]}.gguf")
        if not path.exists():
            source = folder if weights == "auto" else self.gguf(model, "auto")
            started, partial = time.perf_counter(), path.with_suffix(".partial")
            if weights == "auto":
                converter = self._bench.parents[2] / "convert_hf_to_gguf.py"
                # The converter expects a hybrid to come with layers for multi-token prediction.
                flags = ["--no-mtp"] * ("linear_attention" in (folder / "config.json").read_text(encoding="utf-8"))
                _run(sys.executable, converter, source, *flags, "--outtype", "bf16", "--outfile", partial)
            else:
                _run(self._bench.with_name("llama-quantize"), source, partial, TYPES[weights])
            partial.rename(path)
            print(f"llama.cpp made {path.name} in {time.perf_counter() - started:.1f} s", file=sys.stderr)
        return path

    def rates(self, gguf: Path, threads: int, depth: int, tokens: dict[str, int]) -> dict[str, float]:
        """Tokens per second, by phase. In a long context, the better of flash attention on and off."""
        # llama-bench skips a test of no tokens.
        prefill = tokens.get("prefill", 0)
        decode = tokens.get("decode", 0)
        # Its own warm-up is the whole prompt once more. A short test ahead of the timed ones reads the weights too.
        prompts = f"{WARM_UP_TOKENS},{prefill}"
        command = [self._bench, "-m", gguf, "-t", threads, "-r", 1, "-o", "json", "--no-warmup"]
        command += ["-p", prompts, "-n", decode, "-d", depth]
        if depth or prefill > SHORT_CONTEXT:
            command += ["-fa", "0,1"]
        runs = json.loads(_run(*command))
        fields = {"prefill": "n_prompt", "decode": "n_gen"}
        return {
            phase: max(run["avg_ts"] for run in runs if run[fields[phase]] == count) for phase, count in tokens.items()
        }
