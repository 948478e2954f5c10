"""Recurrences as their authors write them, in chunks, and a model around any of them."""

import torch
import torch.nn.functional as F
from torch import nn

CHUNK = 16
HEADS, WIDTH = 4, 6


def chunk_of(x, start):
    """From [batch, tokens, heads, width] to [batch, heads, tokens, width]."""
    return x[:, start : start + CHUNK].transpose(1, 2)


def in_chunks(q, k, v, log_decay, beta=None, state=None):
    """Linear attention, or with `beta` a delta rule. The decay has a width of 1, or the keys'."""
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    state = v.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3]) if state is None else state
    corrects, outputs = beta is not None, []
    for start in range(0, v.shape[1], CHUNK):
        queries, keys, values, logs = (chunk_of(x, start) for x in (q, k, v, log_decay))
        total = logs.cumsum(2)
        is_earlier = torch.ones(logs.shape[2], logs.shape[2], dtype=torch.bool).tril()[..., None]
        decayed_keys = (total[:, :, :, None] - total[:, :, None]).where(is_earlier, -torch.inf).exp() * keys[:, :, None]
        if corrects:
            betas = chunk_of(beta[..., None], start)
            overlaps = betas * (keys[:, :, :, None] * decayed_keys).sum(-1)
            errors = betas * (values - keys * total.exp() @ state)
            values = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
        outputs.append(queries * total.exp() @ state + (queries[:, :, :, None] * decayed_keys).sum(-1) @ values)
        state = state * total[:, :, -1:].exp().mT + (keys * (total[:, :, -1:] - total).exp()).mT @ values
    return torch.cat(outputs, 2).transpose(1, 2), state


def shuffled_delta(strength, content, forgetting, address, *, question):
    """Takes its heads first and a rate of decay, and normalises with an eps of its own."""
    q, k = (F.normalize(x, dim=-1).transpose(1, 2) for x in (question, address))
    return 0.3 * in_chunks(q, k, content.transpose(1, 2), -forgetting.mT[..., None], strength.mT)[0]


class Mixed(nn.Module):
    """`mix` gets this module, and then q, k, v and a gate of [1, T, HEADS, WIDTH] and two of [1, T, HEADS]."""

    def __init__(self, mix):
        super().__init__()
        torch.manual_seed(0)
        self.mix, self.table = mix, nn.Embedding(211, HEADS * (4 * WIDTH + 2))
        self.per_head = nn.Parameter(torch.rand(3, HEADS))
        self.state = nn.Parameter(torch.randn(1, HEADS, WIDTH, WIDTH))

    def forward(self, ids):
        q, k, v, gate, a, b = self.table(ids).unflatten(-1, (HEADS, -1)).split([WIDTH] * 4 + [1, 1], -1)
        return self.mix(self, q, 0.2 * k, v, -gate.exp(), -a[..., 0].exp(), b[..., 0].sigmoid()).flatten(2)
