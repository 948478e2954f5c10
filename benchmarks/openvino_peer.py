"""Drives OpenVINO GenAI, which has a virtual environment of its own because it needs an older transformers.

python -m venv VENV
VENV/bin/pip install torch==2.13.0
VENV/bin/pip install "openvino-genai==2026.4.*" "optimum-intel[openvino]==2.4.*" torch==2.13.0
VENV/bin/pip uninstall -y torchvision
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tensorlift.checkpoint.source import locate

FORMATS = {"auto": "fp16", "int8": "int8", "int4": "int4"}
WORKER = Path(__file__).with_name("openvino_worker.py")
# These turn off the usage reports of OpenVINO and of its quantiser.
NO_TELEMETRY = {"CI": "true", "NNCF_CI": "1"}
REASON_CHARACTERS = 240


class OpenVinoError(Exception):
    """OpenVINO cannot export or run a model. The message is one line."""


def _reason(log: str, status: int) -> str:
    """The last exception in a process's log, on one line."""
    exceptions = list(re.finditer(r"^[\w.]*(Error|Exception): ", log, re.MULTILINE))
    if not exceptions:
        return f"exit status {status}"
    return " ".join(log[exceptions[-1].start() :].split())[:REASON_CHARACTERS]


class OpenVino:
    def __init__(self, python: Path) -> None:
        # Not resolved, since a virtual environment's Python is a link to one outside it.
        self._python = python.absolute()
        self._exports = self._python.parents[1] / "models"
        self._environment = os.environ | NO_TELEMETRY

    def export(self, model: str, weights: str) -> Path:
        """Made once, and kept in VENV/models under the model's name. Delete it if the model changes."""
        path = self._exports / f"{Path(model).name}-{FORMATS[weights]}"
        if path.exists():
            return path
        # An export can take minutes to fail, so a failure is kept too.
        failure = path.with_name(f"{path.name}.failed")
        if failure.exists():
            raise OpenVinoError(f"{failure.read_text(encoding='utf-8')} (delete {failure.name} to try again)")

        started = time.perf_counter()
        partial = path.with_name(f"{path.name}.partial")
        self._exports.mkdir(exist_ok=True)
        command = [self._python.with_name("optimum-cli"), "export", "openvino", "--model", locate(model).folder]
        command += ["--task", "text-generation-with-past", "--weight-format", FORMATS[weights]]
        if weights == "int4":
            # Otherwise a matrix whose width is no multiple of 128 stays in 16 bits.
            command += ["--group-size-fallback", "adjust"]
        result = subprocess.run(
            [*command, partial], env=self._environment, capture_output=True, text=True, errors="replace"
        )
        if result.returncode:
            shutil.rmtree(partial, ignore_errors=True)
            reason = f"the export failed: {_reason(result.stderr, result.returncode)}"
            # A signal, such as a kill for lack of memory, says nothing about the model.
            if result.returncode > 0:
                failure.write_text(reason, encoding="utf-8")
            raise OpenVinoError(reason)
        partial.rename(path)
        print(f"OpenVINO made {path.name} in {time.perf_counter() - started:.1f} s", file=sys.stderr)
        return path

    @contextmanager
    def loaded(self, export: Path, threads: int) -> Iterator[Callable[[dict[str, int]], dict[str, float]]]:
        """Starts a worker, and gives a function from the tokens of each phase to their tokens per second."""
        command = [self._python, "-I", WORKER, export, str(threads)]
        pipe = subprocess.PIPE
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            worker = subprocess.Popen(command, env=self._environment, stdin=pipe, stdout=pipe, stderr=log, bufsize=0)

            def rates(tokens: dict[str, int]) -> dict[str, float]:
                # A worker that has died gives no reply, and its log says why.
                with suppress(BrokenPipeError):
                    worker.stdin.write(f"{json.dumps(tokens)}\n".encode())
                if reply := worker.stdout.readline():
                    return json.loads(reply)
                status = worker.wait()
                log.seek(0)
                raise OpenVinoError(f"the run failed: {_reason(log.read(), status)}")

            with worker:
                try:
                    yield rates
                finally:
                    worker.kill()
