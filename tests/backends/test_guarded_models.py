"""Traced models between guard pages. Unlike sketches, they have several layers, fused projections and RoPE's views."""

import numpy as np
import pytest

from tensorlift.backends.cpu.backend import CpuBackend
from tensorlift.backends.cpu.targets import select_target
from tensorlift.compiler.build import build_module
from tensorlift.compiler.settings import Settings
from tensorlift.model import Model
from tensorlift.runtime.engine import Engine
from tests.backends.guards.census import assert_guarded
from tests.backends.guards.passes import Layout
from tests.support import logits_in_chunks, random_ids, small_model
from tests.test_architectures import TYPES

BACKEND = CpuBackend(select_target(), 3)


@pytest.mark.parametrize(
    ("model_type", "weights"), [("gemma3_text", "auto"), ("gpt_neox", "int8"), ("qwen3_5_moe_text", "int4")]
)
def test_a_whole_model_between_guards(tmp_path, model_type, weights):
    layout = Layout()
    with layout.recording():
        build_module(small_model(model_type, **TYPES[model_type][1]), tmp_path, Settings(BACKEND, weights))
    model, ids = Model(Engine(tmp_path, BACKEND)), random_ids(300)
    layout.guard(model.engine)
    with assert_guarded(["MatmulKernel", "AttentionKernel"]):
        whole = model.sequence().commit(ids, all_logits=True)
        np.testing.assert_array_equal(logits_in_chunks(model, ids, [1, 2, 7, 117, 1, 1, 8, 33]), whole)
        sequence = model.sequence()
        for length in 290, 283, 127:
            sequence.commit(ids[len(sequence) :])
            sequence.rewind(length)
        np.testing.assert_array_equal(sequence.commit(ids[127:], all_logits=True), whole[127:])
