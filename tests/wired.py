"""A classifier whose weights are set by hand, so that its circuit and its repair are known.

It takes tables of two columns and two classes, so a row is a feature token (0) and a label token
(1). It has three layers of feature_attn, sample_attn and mlp, with two heads and no norms. All of
the circuit is at the label token.

GATHERER  copies the row's two cells x from the feature token.
SQUARER   writes |x|², by straight pieces that are exact at the multiples of 0.5 up to 4.
VOTER     attends by -SHARPNESS |x - x'|², and writes the mean label, in [-1, 1], as the vote.
BACKUP    does the same, but its query turns away from the class that the stream's vote already
          favours. It adds BACKUP_GAIN tanh(atanh(true vote) - FEEDBACK stream's vote): little in a
          clean run, and much of the vote once the voter's is lost. The twin has no backup.

The logit of class 1 less that of class 0 is 2 GAIN times the vote. Every other head and MLP is a
decoy: it has random weights and reads the whole stream, but writes only where the circuit and the
head do not read, so its effect is exactly 0. So is that of the four at any other token or role.
"""

from typing import NamedTuple

import numpy as np
import torch

from hooked_tabular import CustomConfig, HookedTabularTransformer, Table

SHARPNESS, FEEDBACK, BACKUP_GAIN, GAIN = 0.15, 1.1, 0.5, 3.0
KNOTS = torch.arange(0, 4, 0.5)
FEATURE_TOKEN, LABEL_TOKEN = 0, 1
# The stream's channels.
CELLS, LABEL, POINT, SQUARE, VOTE, SPARE = slice(0, 2), 2, slice(3, 5), 5, 6, slice(7, None)


class Unit(NamedTuple):
    layer: int
    sublayer: str
    head: int | None


GATHERER = Unit(0, "feature_attn", 0)
SQUARER = Unit(0, "mlp", None)
VOTER = Unit(1, "sample_attn", 0)
BACKUP = Unit(2, "sample_attn", 1)
EMBED, OUTPUT = "embed", "output"


def nodes(backup=True):
    """Every (unit, token, role) whose activation reaches the output."""
    roles = [(GATHERER, "context"), (GATHERER, "test"), (SQUARER, "context"), (VOTER, "test")]
    if backup:
        roles.append((BACKUP, "test"))
    return {(unit, LABEL_TOKEN, role) for unit, role in roles}


def edges(backup=True):
    """Every (sender, receiver, the receiver's input) that carries something to the output."""

    def of_a_voter(head):
        reads = {(GATHERER, "q"), (GATHERER, "k"), (SQUARER, "k"), (EMBED, "v")}
        return {(sender, head, into) for sender, into in reads} | {(head, OUTPUT, "in")}

    found = {(EMBED, GATHERER, "v"), (GATHERER, SQUARER, "in"), *of_a_voter(VOTER)}
    if backup:
        found |= {*of_a_voter(BACKUP), (VOTER, BACKUP, "q"), (EMBED, BACKUP, "k")}
    return found


@torch.no_grad()
def wired(backup=True):
    """The model, or with `backup=False` its twin."""
    cfg = CustomConfig(
        task="classification",
        n_layers=3,
        d_model=12,
        n_heads=2,
        d_head=4,
        d_mlp=4 * len(KNOTS),
        d_out=2,
        norm=None,
        activation="relu",
        decoder="linear",
        columns_per_token=2,
    )
    model = HookedTabularTransformer(cfg).eval()
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        weight.zero_()
        if ".W_" in name:
            part = weight[..., SPARE] if name.endswith(("W_O", "W_out")) else weight
            part.copy_(0.2 * torch.randn(part.shape, generator=generator))

    model.embed.features.weight[CELLS] = torch.eye(2)
    model.embed.label.weight[LABEL] = torch.tensor([-1.0, 1.0])
    model.unembed.decoder.weight[:, VOTE] = torch.tensor([-GAIN, GAIN])

    attention, head = _cleared(model, GATHERER)
    attention.W_V[head, CELLS, :2] = torch.eye(2)
    attention.W_O[head, :2, POINT] = 2 * torch.eye(2)  # it attends evenly to the two tokens

    mlp, _ = _cleared(model, SQUARER)
    directions = torch.cat([torch.eye(2), -torch.eye(2)], dim=1)
    mlp.W_in[POINT] = directions.repeat_interleave(len(KNOTS), dim=1)
    mlp.b_in[:] = -KNOTS.repeat(4)
    mlp.W_out[:, SQUARE] = torch.where(KNOTS == 0, 0.5, 1.0).repeat(4)

    _vote(*_cleared(model, VOTER), gain=1, feedback=0)
    if backup:
        _vote(*_cleared(model, BACKUP), BACKUP_GAIN, FEEDBACK)
    return model


def _cleared(model, unit):
    sublayer = model.blocks[unit.layer].sublayers[unit.sublayer]
    for name, weight in sublayer.named_parameters():
        if name.startswith("W_"):
            weight[... if unit.head is None else unit.head] = 0
    return sublayer, unit.head


def _vote(attention, head, gain, feedback):
    """The score is SHARPNESS (2 x·x' - |x'|²) - feedback vote label'. |x|² would cancel."""
    unscale = 1 / attention.scale
    attention.W_Q[head, POINT, :2] = unscale * 2 * SHARPNESS * torch.eye(2)
    attention.W_K[head, POINT, :2] = torch.eye(2)
    attention.b_Q[head, 2] = -unscale * SHARPNESS
    attention.W_K[head, SQUARE, 2] = 1
    if feedback:
        attention.W_Q[head, VOTE, 3] = -unscale * feedback
        attention.W_K[head, LABEL, 3] = 1
    attention.W_V[head, LABEL, 0] = 1
    attention.W_O[head, 0, VOTE] = gain


def wired_table(seed=0, share=0.5, spread=0.5, n_context=40, n_test=20):
    """Two clusters at opposite corners. Half the context is class 1, and `share` of the test."""
    rng = np.random.default_rng(seed)
    context, test = np.arange(n_context) % 2, np.arange(n_test) < share * n_test
    y = np.concatenate([rng.permutation(context), rng.permutation(test)])
    x = np.outer(2 * y - 1, rng.choice([-1, 1], 2)) + spread * rng.normal(size=(len(y), 2))
    return Table(x[:n_context], y[:n_context], x[n_context:], y[n_context:])


def wired_tables(seed=0):
    """Tables for a study, which needs the damage to differ between them.

    Most donors vote for class 1, which harms the tables where it is rare. The clusters are tight,
    so that the median margin, which the study uses, is nearly linear in the votes.
    """
    shares = [0.1] * 3 + [0.9] * 7
    return {f"t{i}": wired_table([seed, i], share, 0.1) for i, share in enumerate(shares)}
