"""Compiles a grammar in a process of its own, before a caller's process dares to.

llguidance recurses along a chain of rules until the stack overflows, and some intersections of patterns take it
exponential time. No count of a grammar's parts foretells all of that. This file is the child's program too, so it
imports nothing of ours.
"""

import hashlib
import os
import subprocess
import sys
import threading
import time
from functools import lru_cache
from pathlib import Path

import llguidance

MAX_SECONDS = 1.0  # of processor time
# Well under that of any thread that would compile it later.
_STACK_BYTES = 1 << 20
_TOO_SLOW = 3
# Each step of an agent brings all its tools again, and there may be hundreds.
_REMEMBERED = 2048


def problem_in_trial(grammar: str) -> str:
    """Empty if it compiles. The child has a vocabulary of bytes, so a special token must be written as <[1]>."""
    if not (known := _outcomes(hashlib.sha256(grammar.encode()).digest())):
        known.append(_tried(grammar))
    return known[0]


@lru_cache(_REMEMBERED)
def _outcomes(digest: bytes) -> list[str]:
    """Empty until that grammar has been tried. The grammars themselves would be too large to keep."""
    return []


def _tried(grammar: str) -> str:
    environment = os.environ | {"PYTHONPATH": str(Path(llguidance.__file__).parents[1])}
    command = [sys.executable, "-S", "-P", __file__]
    child = subprocess.run(command, input=grammar.encode(), capture_output=True, env=environment)
    if child.returncode == _TOO_SLOW:
        return f"it takes more than {MAX_SECONDS:g} second to compile"
    return "its rules or references are nested too deeply" if child.returncode else child.stdout.decode()


def _compile(grammar: str) -> None:
    limits = llguidance.LLParserLimits(verbose_errors=False)
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()
    sys.stdout.buffer.write(matcher.get_error().encode())


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    worker = threading.Thread(target=_compile, args=(sys.stdin.buffer.read().decode(),))
    deadline = time.process_time() + MAX_SECONDS
    worker.start()
    while worker.is_alive():
        if time.process_time() > deadline:
            os._exit(_TOO_SLOW)
        worker.join(0.05)
