"""Every kernel compiles in bfloat16 at the benchmark models' sizes."""

import json
import os
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

SHARED_BYTES = {"80": 163 << 10, "90": 227 << 10}


def triton_functions():
    """The names of all functions that are launched."""
    from tensorlift.backends import gpu

    lines = [line for path in Path(gpu.__file__).parent.rglob("*.py") for line in path.read_text().splitlines()]
    return {re.match(r"def (\w+)", line)[1] for before, line in pairwise(lines) if before == "@kernel"}


def test_each_kernel_fits_in_shared_memory_on_sm_80_and_sm_90():
    command = [sys.executable, "-m", "tests.backends.gpu.compile_all", *SHARED_BYTES]
    found = json.loads(
        subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"})
    )
    for capability, most in SHARED_BYTES.items():
        assert {name for name, _ in found[capability]} == triton_functions()
        assert not [(name, shared) for name, shared in found[capability] if shared > most]
