"""A small byte-level GPT. It knows nothing of ptc or of parallelism."""

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY = 256
CONTEXT = 64
LAYERS = 4
HEADS = 12
WIDTH = 96


class Embedding(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden: Tensor = self.tokens(tokens) + self.positions(torch.arange(tokens.size(1)))
        return hidden


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.query = nn.Linear(WIDTH, WIDTH, bias=False)
        self.key = nn.Linear(WIDTH, WIDTH, bias=False)
        self.value = nn.Linear(WIDTH, WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        normed = self.attention_norm(hidden)
        # Under tensor parallelism a rank has only some of the heads.
        query, key, value = (
            project(normed).unflatten(-1, (-1, WIDTH // HEADS)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.out(attended.transpose(1, 2).flatten(2))
        hidden = hidden + self.down(functional.gelu(self.up(self.mlp_norm(hidden))))
        return hidden


class GPT(nn.Module):
    """Parts may be removed to make a pipeline stage; the others keep their names."""

    def __init__(self) -> None:
        super().__init__()
        self.embed: nn.Module = Embedding()
        self.layers = nn.ModuleDict({str(index): Layer() for index in range(LAYERS)})
        self.head: nn.Module = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        )

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.embed(inputs)
        for layer in self.layers.values():
            hidden = layer(hidden)
        outputs: Tensor = self.head(hidden)
        return outputs
