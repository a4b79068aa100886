"""nanoTabPFN has no package to test against, so this is its description in plain torch."""

import torch
import torch.nn.functional as F
from torch import nn

from standins.weights import randomise

ARCHITECTURE = {
    "num_layers": 3,
    "embedding_size": 12,
    "num_attention_heads": 3,
    "mlp_hidden_size": 20,
    "num_outputs": 10,
}


def group(**modules):
    return nn.ModuleDict(modules)


class Nano(nn.Module):
    def __init__(self):
        super().__init__()
        n_layers, d, n_heads, d_mlp, d_out = ARCHITECTURE.values()
        self.feature_encoder = group(linear_layer=nn.Linear(1, d))
        self.target_encoder = group(linear_layer=nn.Linear(1, d))
        self.transformer_blocks = nn.ModuleList(
            group(
                self_attention_between_features=nn.MultiheadAttention(d, n_heads, batch_first=True),
                self_attention_between_datapoints=nn.MultiheadAttention(d, n_heads),
                linear1=nn.Linear(d, d_mlp),
                linear2=nn.Linear(d_mlp, d),
                **{f"norm{i}": nn.LayerNorm(d) for i in (1, 2, 3)},
            )
            for _ in range(n_layers)
        )
        self.decoder = group(linear1=nn.Linear(d, d_mlp), linear2=nn.Linear(d_mlp, d_out))
        randomise(self, writers=("out_proj.weight", "linear2.weight"))

    def forward(self, x, y):
        return torch.stack([self.one_table(*table) for table in zip(x, y, strict=True)])

    def one_table(self, x, y):
        n = len(y)
        x = ((x - x[:n].mean(dim=0)) / (x[:n].std(dim=0) + 1e-8)).clamp(-100, 100)
        y = torch.cat([y, y.mean().expand(len(x) - n)])
        cells = self.feature_encoder.linear_layer(x[..., None])
        h = torch.cat([cells, self.target_encoder.linear_layer(y[:, None, None])], dim=1)
        for block in self.transformer_blocks:
            h = block.norm1(h + block.self_attention_between_features(h, h, h)[0])
            h = block.norm2(h + block.self_attention_between_datapoints(h, h[:n], h[:n])[0])
            h = block.norm3(h + block.linear2(F.gelu(block.linear1(h))))
        return self.decoder.linear2(F.gelu(self.decoder.linear1(h[n:, -1])))


def write(path, tensors):
    torch.save({"epoch": 3, "architecture": ARCHITECTURE, "model": tensors, "optimizer": {}}, path)
    return path
