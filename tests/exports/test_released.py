"""Exports that a release wrote. Every later one must open them and compute the same, so they are never made again.

Each logits.npy has the float64 reference's logits for the ids 0 to 5, from the weights as they were before saving.

1-weights   float32, bfloat16 and float16; our rotated 4, 6 and 8 bits in groups of 3 to 5 blocks; publishers' formats
1-specs     every kind of spec, and each of attention's options
1-preview   a block-diffusion model's preview; preview.npy is what the kernels gave for the ids 3 to 5 after 0 to 2
2-encoder   pooling, marks and biases to both sides; test_encoders.py runs it

format1, beside them, is a whole model with a tokenizer, a template and tables over positions.
"""

from pathlib import Path
from typing import get_args

import numpy as np
import pytest

import tensorlift
from tensorlift import reference, specs
from tensorlift.exports.reading import Export
from tensorlift.plan.statics import widened
from tensorlift.reference.contract import relative_rms_error
from tensorlift.specs.program import AnySpec

FOLDER = Path(__file__).with_name("released")
IDS = np.arange(6)
OUTPUTS_PER_MATRIX = 4


@pytest.mark.parametrize("name", ["1-weights", "1-specs", "1-preview"])
def test_a_released_export_means_what_it_did(name):
    export = Export(FOLDER / name, name)
    given = {x.symbol: widened(export.read(x.symbol)) for x in export.statics}
    (logits,) = reference.evaluate(export.program, given | {export.program.inputs[0]: IDS[None]}, len(IDS))
    np.testing.assert_allclose(logits[0], np.load(FOLDER / name / "logits.npy"), rtol=1e-5, atol=1e-5)


def test_some_released_export_has_each_kind_of_spec():
    """A new kind needs a new export here."""
    programs = [Export(folder, folder.name).program for folder in FOLDER.iterdir()]
    assert {type(spec) for x in programs for spec in x.specs} == set(get_args(AnySpec)) - {specs.UnloweredSpec}


def test_released_specs_run():
    logits = tensorlift.load(FOLDER / "1-specs", threads=1).sequence().commit(IDS, all_logits=True)
    np.testing.assert_allclose(logits, np.load(FOLDER / "1-specs/logits.npy"), rtol=2e-5, atol=2e-5)


def test_a_released_preview_runs():
    sequence = tensorlift.load(FOLDER / "1-preview", threads=1).sequence()
    sequence.commit(IDS[:3])
    np.testing.assert_allclose(sequence.preview(IDS[3:]), np.load(FOLDER / "1-preview/preview.npy"), atol=2e-5)


@pytest.mark.parametrize("cpu", ["", "generic"], ids=["host", "generic"])
def test_released_weights_run_at_their_own_size(cpu, monkeypatch):
    monkeypatch.setenv("TENSORLIFT_CPU", cpu)
    model = tensorlift.load(FOLDER / "1-weights", threads=1)
    kernels = {call.kernel.partition(".")[0] for call in model.engine.image.calls}
    assert {f"matmul_{form.name}" for form in Export(FOLDER / "1-weights", "").manifest.formats} <= kernels
    logits, expected = model.sequence().commit(IDS, all_logits=True), np.load(FOLDER / "1-weights/logits.npy")
    for start in range(0, expected.shape[1], OUTPUTS_PER_MATRIX):
        own = slice(start, start + OUTPUTS_PER_MATRIX)
        assert relative_rms_error(logits[:, own], expected[:, own]) < 0.03, start
