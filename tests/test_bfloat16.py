"""`weights="bfloat16"` on a float32 model."""

import numpy as np
import torch

import tensorlift
from tests.support import random_ids, small_model


def logits(model):
    return model.sequence().commit(random_ids(20), all_logits=True)


def test_it_runs_as_a_checkpoint_whose_matrices_were_rounded(tmp_path):
    (module := small_model(num_hidden_layers=1)).save_pretrained(tmp_path / "float32")
    exact = tensorlift.load(tmp_path / "float32", threads=1)
    model = tensorlift.load(tmp_path / "float32", "bfloat16", threads=1)
    other = small_model(seed=1, num_hidden_layers=1).state_dict()
    for matrix in (x for x in module.parameters() if x.dim() > 1):
        matrix.data = matrix.data.to(torch.bfloat16)
    module.save_pretrained(tmp_path / "rounded")
    rounded = tensorlift.load(tmp_path / "rounded", threads=1)
    np.testing.assert_array_equal(logits(model), logits(rounded))

    model.save(tmp_path / "export")
    exact.save(tmp_path / "exact")
    for folder, weights in ("export", "auto"), ("exact", "bfloat16"):
        np.testing.assert_array_equal(logits(tensorlift.load(tmp_path / folder, weights, threads=1)), logits(model))
    for each in model, rounded:
        each.update_weights(other)
    np.testing.assert_array_equal(logits(model), logits(rounded))
