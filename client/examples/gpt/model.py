"""A small byte-level GPT. It knows nothing of ptc or of parallelism."""

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY = 256
CONTEXT = 64
HEADS = 12


class Embedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Embedding(CONTEXT, width)

    def forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.size(1), device=tokens.device)
        hidden: Tensor = self.tokens(tokens) + self.positions(positions)
        return hidden


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.head_width = width // HEADS
        self.attention_norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        normed = self.attention_norm(hidden)
        # Under tensor parallelism a rank has only some of the heads.
        query, key, value = (
            project(normed).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.out(attended.transpose(1, 2).flatten(2))
        hidden = hidden + self.down(functional.gelu(self.up(self.mlp_norm(hidden))))
        return hidden


class GPT(nn.Module):
    """Parts may be removed to make a pipeline stage; the others keep their names."""

    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.embed: nn.Module = Embedding(width)
        self.layers = nn.ModuleDict({str(index): Layer(width) for index in range(layers)})
        self.head: nn.Module = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, VOCABULARY, bias=False)
        )

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.embed(inputs)
        for layer in self.layers.values():
            hidden = layer(hidden)
        outputs: Tensor = self.head(hidden)
        return outputs
