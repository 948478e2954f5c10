"""Recurrences written as plain loops over tokens. Each becomes a scan, with no kernel written for it.

python examples/recurrent_mixers.py
"""

import torch
from torch import nn
from torch.nn import functional as F

import tensorlift


class Tides(nn.Module):
    """A mixer made up for this example. Each head keeps a matrix that forgets faster the more it is surprised."""

    def __init__(self, width: int, heads: int = 2) -> None:
        super().__init__()
        self.heads, self.project = heads, nn.Linear(width, 3 * width)
        self.calm = nn.Parameter(torch.rand(heads, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.project(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        k = F.normalize(k, dim=-1)
        memory = x.new_zeros(len(x), self.heads, k.shape[-1], v.shape[-1])
        tide, outputs = x.new_ones(len(x), self.heads, v.shape[-1]), []
        for t in range(x.shape[1]):
            surprise = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], memory)
            tide = 0.8 * tide + 0.2 * surprise.abs()
            keep = torch.sigmoid(4 * self.calm - tide)
            memory = memory * keep[:, :, None] + k[:, t, :, :, None] * surprise.tanh()[:, :, None]
            outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], memory))
        return torch.stack(outputs, 1).flatten(2)


class Rwkv7(nn.Module):
    """The state is decayed by channel, has one direction replaced, and gains a value under a key."""

    def __init__(self, width: int, heads: int = 2) -> None:
        super().__init__()
        self.heads, self.project = heads, nn.Linear(width, 5 * width)
        self.mix = nn.Parameter(torch.rand(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        earlier = F.pad(x, (0, 0, 1, -1))
        r, w, k, v, a = self.project(x + (earlier - x) * self.mix).unflatten(-1, (5, self.heads, -1)).unbind(2)
        decay, removed = torch.exp(-0.6 * w.sigmoid()), F.normalize(k, dim=-1)
        added = removed * a.sigmoid()
        state, y = x.new_zeros(len(x), self.heads, v.shape[-1], k.shape[-1]), torch.empty_like(v)
        for t in range(x.shape[1]):
            old = state @ removed[:, t, :, :, None]
            state = state * decay[:, t, :, None] - old @ added[:, t, :, None] + v[:, t, :, :, None] @ k[:, t, :, None]
            y[:, t] = (state @ r[:, t, :, :, None]).squeeze(-1)
        return y.flatten(2)


class GatedLinearAttention(nn.Module):
    def __init__(self, width: int, heads: int = 2) -> None:
        super().__init__()
        self.heads, self.project = heads, nn.Linear(width, 4 * width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.project(x).unflatten(-1, (4, self.heads, -1)).unbind(2)
        size = parts[0].shape[-1]
        state, outputs = x.new_zeros(len(x), self.heads, size, size), []
        for q, k, v, g in zip(*(part.unbind(1) for part in parts), strict=True):
            state *= g.sigmoid().unsqueeze(-1)
            state += k.unsqueeze(-1) * v.unsqueeze(-2)
            outputs.append((q.unsqueeze(-1) * state).sum(-2) * size**-0.5)
        return torch.stack(outputs, 1).flatten(2)


class Mamba(nn.Module):
    def __init__(self, width: int, size: int = 8, taps: int = 4) -> None:
        super().__init__()
        self.conv = nn.Conv1d(width, width, taps, padding=taps - 1, groups=width)
        self.sizes, self.project = [width, size, size], nn.Linear(width, width + 2 * size)
        self.log_rates, self.skip = nn.Parameter(torch.randn(width, size)), nn.Parameter(torch.ones(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = x.shape[1]
        u = F.silu(self.conv(x.mT)[..., :tokens].mT)
        step, b, c = self.project(u).split(self.sizes, -1)
        step = F.softplus(step)
        decays = torch.exp(torch.einsum("btd,dn->btdn", step, -self.log_rates.exp()))
        inputs = (step * u)[..., None] * b[:, :, None]
        state, outputs = x.new_zeros(len(x), *self.log_rates.shape), []
        for t in range(tokens):
            state = decays[:, t] * state + inputs[:, t]
            outputs.append(torch.einsum("bdn,bn->bd", state, c[:, t]))
        return torch.stack(outputs, 1) + u * self.skip


class Lstm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.of_input, self.of_hidden = nn.Linear(width, 4 * width), nn.Linear(width, 4 * width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = cell = x.new_zeros(len(x), x.shape[-1])
        outputs = []
        for row in x.transpose(0, 1):
            admit, forget, candidate, show = (self.of_input(row) + self.of_hidden(hidden)).chunk(4, -1)
            cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
            hidden = show.sigmoid() * cell.tanh()
            outputs.append(hidden)
        return torch.stack(outputs, 1)


class LanguageModel(nn.Module):
    def __init__(self, mixer: nn.Module, width: int, vocabulary: int = 211) -> None:
        super().__init__()
        self.embed, self.mixer = nn.Embedding(vocabulary, width), mixer
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, vocabulary)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.embed(ids)
        return self.head(self.norm(x + self.mixer(x)))


MIXERS = Tides, Rwkv7, GatedLinearAttention, Mamba, Lstm

if __name__ == "__main__":
    ids = torch.randint(211, (1, 200))
    for mixer in MIXERS:
        module = LanguageModel(mixer(64), 64).eval()
        logits = tensorlift.load(module).sequence().commit(ids[0].tolist(), all_logits=True)
        error = (module(ids)[0].detach() - torch.from_numpy(logits)).abs().max()
        print(f"{mixer.__name__}: logits within {error:.1e} of PyTorch's")
