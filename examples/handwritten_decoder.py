"""A decoder with its own names and spellings, compiled with no help from its author.

python examples/handwritten_decoder.py
"""

import math

import torch
from torch import nn

import tensorlift


class Steadier(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(0.1 * torch.randn(width))

    def forward(self, x):
        size = ((x * x).sum(dim=-1) / x.shape[-1] + 1e-5).sqrt()
        return (self.gain + 1) * x / size[..., None]


class Listener(nn.Module):
    """Grouped attention over the last `span` tokens, with unit-length queries and keys."""

    def __init__(self, width, ears, shared_ears, span, longest):
        super().__init__()
        self.ears, self.shared_ears, self.span, self.size = ears, shared_ears, span, width // ears
        self.hear = nn.Linear(width, (ears + 2 * shared_ears) * self.size)
        self.speak = nn.Parameter(torch.randn(width, width) / math.sqrt(width))
        angles = torch.outer(torch.arange(longest), 500.0 ** -torch.linspace(0, 1, self.size // 2))
        self.register_buffer("turns", torch.stack([angles.cos(), angles.sin()]), persistent=False)

    def twist(self, x):
        x = x * (x.square().sum(-1, keepdim=True) + 1e-6) ** -0.5
        cos, sin = self.turns[:, : x.shape[1], None]
        even, odd = x[..., 0::2], x[..., 1::2]
        return torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1).flatten(-2)

    def forward(self, x):
        heard = self.hear(x).unflatten(-1, (-1, self.size))
        asks, offers, gifts = heard.split([self.ears, self.shared_ears, self.shared_ears], dim=2)
        offers, gifts = (t.repeat_interleave(self.ears // self.shared_ears, dim=2) for t in (self.twist(offers), gifts))
        liking = 4 * torch.einsum("bihd,bjhd->bhij", self.twist(asks), offers)
        when = torch.arange(x.shape[1])
        ago = when[:, None] - when[None, :]
        liking = liking.masked_fill((ago < 0) | (ago >= self.span), -math.inf)
        liking = (liking - liking.max(dim=-1, keepdim=True).values).exp()
        mixed = torch.einsum("bhij,bjhd->bihd", liking / liking.sum(dim=-1, keepdim=True), gifts)
        return mixed.flatten(2) @ self.speak


class Thinker(nn.Module):
    def __init__(self, width, thoughts):
        super().__init__()
        self.spread = nn.Linear(width, 2 * thoughts, bias=False)
        self.gather = nn.Linear(thoughts, width)

    def forward(self, x):
        content, valve = self.spread(x).chunk(2, dim=-1)
        return self.gather(content * valve / (1 + torch.exp(-valve)))


class Storyteller(nn.Module):
    def __init__(self, words=211, width=72, depth=2, longest=300):
        super().__init__()
        self.lexicon = nn.Parameter(torch.randn(words, width))
        parts = [part for _ in range(depth) for part in (Listener(width, 6, 2, 40, longest), Thinker(width, 150))]
        self.parts = nn.ModuleList(nn.Sequential(Steadier(width), part) for part in parts)
        self.last = Steadier(width)

    def forward(self, words):
        x = self.lexicon[words]
        for part in self.parts:
            x = x + part(x)
        return self.last(x) @ self.lexicon.T / 8


def main():
    torch.manual_seed(0)
    storyteller, words = Storyteller(), torch.randint(211, (100,))
    model = tensorlift.load(storyteller)
    print("Recognised:", ", ".join(sorted({spec.title for spec in model.program.specs})))
    ours = model.sequence().commit(words, all_logits=True)
    eager = storyteller(words[None])[0].detach().numpy()
    print(f"Largest difference from eager PyTorch: {abs(ours - eager).max():.1e}")


if __name__ == "__main__":
    main()
