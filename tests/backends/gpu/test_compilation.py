"""Every kernel compiles in bfloat16 at the benchmark models' sizes, and at the sizes that need the most memory."""

import json
import os
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

# No GPU from Ampere on has less than sm_86.
SHARED_BYTES = {"sm_80": 163 << 10, "sm_86": 99 << 10, "sm_90": 227 << 10}


def triton_functions():
    """The names of all functions that are launched."""
    from tensorlift.backends import gpu

    lines = [line for path in Path(gpu.__file__).parent.rglob("*.py") for line in path.read_text().splitlines()]
    return {re.match(r"def (\w+)", line)[1] for before, line in pairwise(lines) if before == "@kernel"}


@pytest.mark.parametrize("architecture", SHARED_BYTES)
def test_each_kernel_fits_in_shared_memory(architecture):
    command = [sys.executable, "-m", "tests.backends.gpu.compile_all", architecture.removeprefix("sm_")]
    found = json.loads(
        subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"})
    )
    assert {name for name, _ in found} == triton_functions()
    assert not [(name, shared) for name, shared in found if shared > SHARED_BYTES[architecture]]
