"""These tests run on a GPU if there is one, and otherwise through Triton's interpreter."""

from dataclasses import replace

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def poisoned_state(monkeypatch):
    pytest.importorskip("triton")
    from tensorlift.backends.gpu.memory import DeviceMemory

    block = DeviceMemory.block
    monkeypatch.setattr(DeviceMemory, "block", lambda memory, size: block(memory, size).fill_(0xFF))


@pytest.fixture
def target():
    return "cuda"


@pytest.fixture(autouse=True)
def quicker_interpreter(monkeypatch):
    """It spends most of its time on overflow checks whose results it drops, and on patching Triton at every call."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    builder, patch = interpreter.interpreter_builder, interpreter._patch_lang
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))

    def call(function, *arguments, **options):
        if function.fn.__module__.startswith("triton") and not is_patched():
            patch(function.fn)
        return function.rewrite()(*arguments, **options)

    def is_patched():
        return not interpreter.tl.core.is_builtin(interpreter.tl.core.reshape)

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call)


@pytest.fixture(autouse=True)
def dot_in_one_order(monkeypatch):
    """The interpreter multiplies through BLAS, whose AVX2 kernels sum a row differently by its place in the tile."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")

    def dot(builder, a, b, total, *options):
        left, right = (x.data.astype(total.data.dtype) for x in (a, b))
        return interpreter.TensorHandle(np.einsum("...ij,...jk", left, right) + total.data, total.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
