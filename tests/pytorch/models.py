"""Small transformers models, their batches, and their losses and gradients."""

import copy
from functools import cache

import torch

from benchmarks.small_models import VOCABULARY, small_model
from tests.pytorch.naive import assert_near


@cache
def _built(model_type, **overrides):
    return small_model(model_type, num_hidden_layers=2, **overrides).train()


def fresh(model_type, **overrides):
    return copy.deepcopy(_built(model_type, **overrides))


def batch(padding=None, rows=2, tokens=70, pads=3):
    ids = torch.randint(3, VOCABULARY, (rows, tokens))
    mask = torch.ones_like(ids)
    if padding:
        mask[0, slice(pads) if padding == "left" else slice(-pads, None)] = 0
    return {"input_ids": ids * mask, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def loss_and_gradients(model, inputs):
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return [loss.detach(), *(x.grad.clone() for x in model.parameters() if x.grad is not None)]


def assert_same(actual, expected, tolerance=1e-4):
    for place, (x, y) in enumerate(zip(actual, expected, strict=True)):
        assert_near(x, y, tolerance, place)
