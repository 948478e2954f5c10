"""Compiles the kernels for a GPU that need not be there, and prints each one's shared memory as JSON.

It runs in a process of its own, since Triton is either interpreter or compiler for the life of one.
"""

import json
import sys
from functools import partial, reduce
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
from tensorlift import Mask, ops, specs
from tensorlift.backends.gpu import device, memory
from tensorlift.backends.gpu.chunks import MOST_KEY_SIZE
from tensorlift.backends.gpu.kernels.attention import MOST_HEAD_SIZE
from tensorlift.backends.gpu.kernels.base import PassSizes
from tensorlift.frontend.checkpoint import clover
from tensorlift.pytorch.ops.loss import cross_entropy
from tensorlift.pytorch.ops.routing import combine_rows
from tests import scans
from tests.backends.cpu.test_biases import CASES, biased
from tests.backends.cpu.test_kernels import attention
from tests.backends.cpu.test_preview import router
from tests.sketch import Sketch, T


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
    yield biased(1, *CASES[0]).on_gpu().engine
    yield scans.delta_rule(1, 2, 64, 64).on_gpu().engine
    yield scans.running_softmax(1, 512).on_gpu().engine


def leaves(*shapes):
    return [torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]


def delta_rule(size):
    heads = 1, 64, 16, size
    return ops.gated_delta(*leaves(*[heads] * 3, *[heads[:3]] * 2), use_qk_l2norm_in_kernel=True)[0]


def train(*results):
    for y in results:
        y.backward(torch.ones_like(y))


def train_every_op():
    rows, ids = (64, 1024), torch.arange(64)
    x, *cubes = leaves(rows, (32, 512, 1024), (32, 512, 1024), (32, 1024, 512))
    train(
        ops.rms_norm(*leaves(rows, 1024)),
        ops.softmax(x),
        ops.l2norm(x),
        ops.causal_conv(*leaves((1, 6144, 64), (6144, 4)), activation="silu"),
        delta_rule(128),
        ops.received_experts(x, ids % 32, *cubes),
        combine_rows(x, ids.view(8, 8), *leaves((8, 8))),
        cross_entropy(*leaves((64, 49_152)), ids),
    )


def delta_layer(dtype, size):
    """With its convolution and its preview."""
    sketch, channels = Sketch(1), 3 * size
    x = sketch.permute(sketch.linear(sketch.rows(16), channels, dtype), 0, 2, 1)
    taps = sketch.weight(channels, 2)
    conv = sketch.add(lambda y: specs.CausalConvSpec(x, taps, y), 1, channels, T)
    mixed = sketch.reshape(sketch.permute(conv, 0, 2, 1), 1, T, 3, size)
    q, k, v = (sketch.add(partial(specs.SliceSpec, mixed, axis=2, start=n, step=1), 1, T, 1, size) for n in range(3))
    g, beta = sketch.rows(1), sketch.rows(1)
    y = sketch.add(lambda y: specs.GatedDeltaSpec(q, k, v, g, beta, y, 1.0), 1, T, 1, size)
    weights = specs.GdnPreviewWeights(*map(sketch.weight, (channels, 1, 1, 1)))
    sketch.preview = specs.Preview((specs.GdnPreviewSpec(conv, y, weights, True),))
    return sketch


def many_products():
    """Eight matmuls that fuse into one."""
    sketch = Sketch(1)
    x = sketch.rows(256)
    reduce(partial(sketch.map, "mul"), [sketch.linear(x, 8192, "bfloat16") for _ in range(8)])
    return sketch


def launch_the_largest():
    """The sizes that need the most shared memory."""
    launch(many_products(), "_matmul")
    for dtype in "bfloat16", "float32":
        launch(delta_layer(dtype, MOST_KEY_SIZE), "_chunked", "_preview")
        heads = attention(1, dtype, 1, 128, MOST_HEAD_SIZE, MOST_HEAD_SIZE, Mask(True), None, False)
        launch(heads, "_attend_splits", "_attend_tiles")
    train(delta_rule(MOST_KEY_SIZE))


def launch(sketch, *names):
    executable = sketch.on_gpu().engine.executable
    for rows in 1, executable._image.max_rows:
        for _, function, grid, arguments in executable._launches(
            "logits", PassSizes(rows, rows, 1, 1), executable._short_output
        ):
            if function.__name__ in names:
                function[grid](**arguments)


def compiled_for(capability):
    target, found = GPUTarget("cuda", capability, 32), []
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )

    def compile_instead(function, grid):
        return lambda *arguments, **options: found.append(function.warmup(*arguments, grid=grid, **options))

    found += [kernel for engine in engines() for kernel in engine.executable.compiled()]
    with patch.object(triton.JITFunction, "__getitem__", compile_instead), ops.interpreted():
        train_every_op()
        launch_the_largest()
    assert all(kernel.asm["cubin"] for kernel in found)
    return sorted({(kernel.name, kernel.metadata.shared) for kernel in found})


if __name__ == "__main__":
    device.interprets, memory.uploaded = lambda: True, lambda weights, _: torch.empty(len(weights), dtype=torch.uint8)
    print(json.dumps(compiled_for(int(sys.argv[1]))))
