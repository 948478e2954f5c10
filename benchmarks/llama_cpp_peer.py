"""Drives a native build of llama.cpp, in the build/bin folder of its source tree."""

import ctypes
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tensorlift.checkpoint.source import locate

TYPES = {"auto": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
WARM_UP_TOKENS = 16
SHORT_CONTEXT = 512
_GGML_F16, _GGML_Q8_0 = 1, 8
# The cache's types lie within so many words of a context's parameters.
_CONTEXT_WORDS = 20


def _run(*command: object) -> bytes:
    result = subprocess.run(list(map(str, command)), capture_output=True)
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stderr.decode(errors='replace')[-2000:]}")
    return result.stdout


class _Handle(ctypes.c_void_p):
    """Unlike its base, it is not turned into an int when it is returned."""


class _Parameters(ctypes.Structure):
    """Room for any version's defaults, which are only handed back."""

    _fields_ = [("words", ctypes.c_uint64 * 128)]


class _Batch(ctypes.Structure):
    _fields_ = [("n_tokens", ctypes.c_int32)] + [
        (name, ctypes.c_void_p) for name in ("token", "embd", "pos", "n_seq_id", "seq_id", "logits")
    ]


_NO_LOG = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(lambda *_: None)


def _call(library: ctypes.CDLL, name: str, result: type | None, *arguments: object) -> Any:
    function = library[f"llama_{name}"]
    function.restype = result
    return function(*arguments)


def _cache_in_q8_0(parameters: _Parameters) -> None:
    """The types of keys and values move between versions. They follow a null callback and its null argument."""
    words, both = list(parameters.words), 1 << 32 | 1
    places = [n for n in range(2, _CONTEXT_WORDS) if words[n - 2 : n + 1] == [0, 0, _GGML_F16 * both]]
    if len(places) != 1:
        sys.exit("cannot find the cache's types among this llama.cpp's parameters")
    parameters.words[places[0]] = _GGML_Q8_0 * both


class LlamaCpp:
    def __init__(self, bench: Path) -> None:
        self._bench = bench.absolute()

    def gguf(self, model: str, weights: str) -> Path:
        """In llama.cpp's counterpart of our `weights`."""
        return self._converted(model) if weights == "auto" else self.quantised(model, TYPES[weights])

    def quantised(self, model: str, form: str, text: str | None = None, threads: int = 0) -> Path:
        """With an importance matrix from the text, if there is one. 0 threads are all."""

        def quantise(path: Path) -> None:
            flags = ["--imatrix", self._importance(model, text, threads)] if text else []
            _run(self._bench.with_name("llama-quantize"), *flags, self._converted(model), path, form, threads)

        return self._kept(model, f"{form}-imatrix" if text else form, quantise)

    def _converted(self, model: str) -> Path:
        def convert(path: Path) -> None:
            folder, converter = locate(model).folder, self._bench.parents[2] / "convert_hf_to_gguf.py"
            # The converter expects a hybrid to come with layers for multi-token prediction.
            flags = ["--no-mtp"] * ("linear_attention" in (folder / "config.json").read_text(encoding="utf-8"))
            _run(sys.executable, converter, folder, *flags, "--outtype", "bf16", "--outfile", path)

        return self._kept(model, TYPES["auto"], convert)

    def _importance(self, model: str, text: str, threads: int) -> Path:
        def collect(path: Path) -> None:
            (source := path.with_suffix(".txt")).write_text(text, encoding="utf-8")
            flags = ["-c", SHORT_CONTEXT, "-t", threads, "--no-ppl", "--parse-special"]
            _run(self._bench.with_name("llama-imatrix"), "-m", self._converted(model), "-f", source, "-o", path, *flags)
            source.unlink()

        return self._kept(model, "importance", collect)

    def _kept(self, model: str, label: str, make: Callable[[Path], None]) -> Path:
        """Made once, and kept beside llama-bench under the model's name. Delete it if the model changes."""
        path = self._bench.with_name(f"{Path(model).name}-{label}.gguf")
        if not path.exists():
            started = time.perf_counter()
            make(unfinished := path.with_suffix(".partial.gguf"))
            unfinished.rename(path)
            print(f"llama.cpp made {path.name} in {time.perf_counter() - started:.1f} s", file=sys.stderr)
        return path

    def logits(self, gguf: Path, threads: int, texts: list[list[int]], kv: str = "auto") -> Iterator[np.ndarray]:
        """[tokens, vocab] for each list of up to 512 ids. The cache is in float16, or for "int8" in q8_0."""
        call = partial(_call, ctypes.CDLL(str(next(self._bench.parent.glob("libllama.[sd]*")))))
        call("log_set", None, _NO_LOG, None)
        call("backend_init", None)
        model = call("model_load_from_file", _Handle, bytes(gguf), call("model_default_params", _Parameters))
        parameters = call("context_default_params", _Parameters)
        if kv == "int8":
            _cache_in_q8_0(parameters)
        context = model and call("init_from_model", _Handle, model, parameters)
        if not context:
            sys.exit(f"llama.cpp cannot load {gguf}")
        call("set_n_threads", None, context, threads, threads)
        vocabulary = call("vocab_n_tokens", ctypes.c_int32, call("model_get_vocab", _Handle, model))
        for text in texts:
            ids, wanted = np.array(text, np.int32), np.ones(len(text), np.int8)
            call("memory_clear", None, call("get_memory", _Handle, context), True)
            if call("decode", ctypes.c_int32, context, _Batch(len(ids), ids.ctypes.data, logits=wanted.ctypes.data)):
                sys.exit(f"llama.cpp cannot run {gguf}")
            logits = call("get_logits", ctypes.POINTER(ctypes.c_float), context)
            yield np.ctypeslib.as_array(logits, (len(ids), vocabulary)).copy()
        call("free", None, context)
        call("model_free", None, model)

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
