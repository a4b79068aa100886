"""Which column does the model use, and which head carries it?"""

import numpy as np
import pandas as pd

from hooked_tabular import (
    HookedTabularTransformer,
    Table,
    attention,
    corruptions,
    interventions,
    lens,
    patching,
)

model = HookedTabularTransformer.from_pretrained("mini-classifier")

# A table whose answer we know: only income decides the label.
columns = ["age", "height", "income", "rooms", "distance", "tenure"]
frame = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 6)), columns=columns)
frame["approved"] = np.where(frame["income"] > 0, "yes", "no")
table = Table.from_frame(frame, target="approved")
truth = (table.y_test == "yes").to_numpy()


def accuracy() -> float:
    return (model.predict(table) == table.y_test).mean()


print(f"Accuracy: {accuracy():.0%}")

# At which depth is the answer ready? Decode the stream after each layer with the model's own head.
probabilities = model.decode(lens.logit_lens(model, table), table)[:, 0, :, 1].cpu().numpy()
print("Accuracy by depth:", ((probabilities > 0.5) == truth).mean(axis=1).round(2))

# Which token carries it? Scramble every column of the test rows, then put one token back at a time.
corrupt = table
for seed, column in enumerate(columns):
    corrupt = corruptions.shuffle_column(corrupt, column, rows="test", seed=seed)
by_token = patching.activation_patch(
    model, table, corrupt, "embed.hook_features", "token", recovery=True
)
print("Share of the score that each token restores:", by_token.to_series().round(2).to_dict())

# Which head across rows carries it? The same, one head at a time.
site = "sample_attn.hook_z"
by_head = patching.activation_patch(model, table, corrupt, site, ("layer", "head"), recovery=True)
layer, head = by_head.to_series().idxmax()
print(f"Head {head} of layer {layer} restores the most: {by_head.max().item():.0%}")

# Does that head look at context rows of the right class? It attends separately at each token.
for token, label in enumerate(model.layouts(table)["blocks"].token_labels):
    vote = attention.label_vote(model, table, token).sel(layer=layer, head=head, label="yes")
    print(f"  at {label}, its vote is right for {((vote.values > 0.5) == truth).mean():.0%}")

# Is it needed? Restoring and removing are different questions, because other heads overlap with it.
with model.hooks([(("z", layer, "sample_attn"), interventions.ablate("mean", heads=head))]):
    print(f"Accuracy without it: {accuracy():.0%}")
