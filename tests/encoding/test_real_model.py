"""MiniLM on its published weights."""

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

import tensorlift
from benchmarks.encoder_accuracy import MODELS, sample_texts


@pytest.mark.filterwarnings("ignore::tensorlift.TruncationWarning")
def test_minilm_gives_what_sentence_transformers_does():
    texts, encoder = sample_texts(24), tensorlift.load_encoder(MODELS[0])
    expected = SentenceTransformer(str(encoder.origin.source.folder), device="cpu").encode(texts, batch_size=4)
    ours = encoder.embed(texts)
    np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=0)
    np.testing.assert_array_equal([encoder.embed(x) for x in texts], ours)
    cosines = (tensorlift.load_encoder(MODELS[0], "int8").embed(texts) * expected).sum(1)
    assert cosines.min() >= 0.995 and cosines.mean() >= 0.999
