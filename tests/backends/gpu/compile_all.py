"""Compiles the kernels for GPUs that need not be there, and prints each one's shared memory as JSON.

It runs in a process of its own, since Triton is either interpreter or compiler for the life of one.
"""

import json
import sys
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights
from triton.backends.compiler import GPUTarget

import tensorlift
from benchmarks import gpu as shapes
from tensorlift import ops
from tensorlift.backends.gpu import device, memory
from tensorlift.frontend.checkpoint import clover
from tensorlift.pytorch.ops.loss import cross_entropy
from tensorlift.pytorch.ops.routing import combine_rows
from tests.backends.cpu.test_preview import router
from tests.sketch import Sketch


def engines():
    """The benchmark models with a layer of each kind, one of their matrices quantised, and Clover's router."""
    for config in shapes.dense(1), shapes.moe(1), shapes.hybrid(2, period=2):
        with no_init_weights():
            module = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        module.tie_weights()
        clover.add_preview_weights(module)
        yield tensorlift.load(module, device="cuda", context=2048).engine
    for weights in "int8", "int4":
        sketch = Sketch(1, weights=weights)
        sketch.linear(sketch.linear(sketch.rows(1024, dtype="bfloat16"), 1024, "bfloat16"), 1024, "bfloat16")
        yield sketch.on_gpu().engine
    yield router(np.zeros((1, 256)), 8, 0.9).on_gpu().engine


def train_every_op():
    def leaves(*shapes):
        return [torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]

    rows, heads, ids = (64, 1024), (1, 64, 16, 128), torch.arange(64)
    x, *cubes = leaves(rows, (32, 512, 1024), (32, 512, 1024), (32, 1024, 512))
    for y in (
        ops.rms_norm(*leaves(rows, 1024)),
        ops.softmax(x),
        ops.causal_conv(*leaves((1, 6144, 64), (6144, 4)), activation="silu"),
        ops.gated_delta(*leaves(*[heads] * 3, *[heads[:3]] * 2), use_qk_l2norm_in_kernel=True)[0],
        ops.received_experts(x, ids % 32, *cubes),
        combine_rows(x, ids.view(8, 8), *leaves((8, 8))),
        cross_entropy(*leaves((64, 49_152)), ids),
    ):
        y.backward(torch.ones_like(y))


def compiled_for(capability, loaded):
    target, found = GPUTarget("cuda", capability, 32), []
    # Triton keeps its kernels by device, so each architecture poses as another one.
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: capability, get_current_stream=lambda _: 0
        )
    )

    def compile_instead(function, grid):
        return lambda *arguments, **options: found.append(function.warmup(*arguments, grid=grid, **options))

    with patch.object(triton.JITFunction, "__getitem__", compile_instead), ops.interpreted():
        train_every_op()
    found += [kernel for engine in loaded for kernel in engine.executable.compiled()]
    assert all(kernel.asm["cubin"] for kernel in found)
    return sorted({(kernel.name, kernel.metadata.shared) for kernel in found})


if __name__ == "__main__":
    device.interprets, memory.uploaded = lambda: True, lambda weights, _: torch.empty(len(weights), dtype=torch.uint8)
    loaded = list(engines())
    print(json.dumps({capability: compiled_for(int(capability), loaded) for capability in sys.argv[1:]}))
