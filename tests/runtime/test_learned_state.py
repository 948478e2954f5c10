"""A recurrence's first state is a weight like any other."""

import torch
from torch import nn

import tensorlift
from tests.frontend.test_loops import model_of
from tests.support import assert_matches_eager, random_ids


class FromZeros(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first = nn.Parameter(torch.zeros(1, width))

    def forward(self, x):
        h = self.first
        return torch.stack([h := 0.9 * h + row for row in x.unbind(1)], 1)


def test_a_first_state_of_zeros_can_be_updated():
    model = tensorlift.load(module := model_of(FromZeros), context=100)
    module.mixer.first.data += 1
    model.update_weights(module.state_dict())
    assert_matches_eager(model, module, random_ids(20))
