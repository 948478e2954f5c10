"""A view of a parameter is that parameter: neither a load nor an update may treat it as another tensor."""

import pytest
import torch
from torch import nn

import tensorlift
from tests.support import assert_matches_eager, random_ids


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head, self.is_scaled = nn.Embedding(211, 8), nn.Linear(8, 211), False

    def forward(self, ids):
        if not self.is_scaled:
            self.head.weight[:5].mul_(0.5)
            self.is_scaled = True
        return self.head(self.embed(ids))


def test_a_load_undoes_a_write_through_a_view():
    module = Model()
    model = tensorlift.load(module, context=20)
    assert torch.equal(module.head.weight, Model().head.weight)
    assert_matches_eager(model, module, random_ids(20))


def test_an_update_is_refused_if_a_view_would_keep_old_values():
    module = Model()
    module.head.tied = module.embed.weight.detach().T
    module.forward = lambda ids: module.embed(ids) @ module.head.tied
    with pytest.raises(tensorlift.TensorliftError, match=r"head\.tied is a view of a parameter"):
        tensorlift.load(module, context=20).update_weights(module.state_dict())
