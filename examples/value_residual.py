"""A plug-in whose layers share something: each mixes the first layer's values into its own (Zhou et al., 2024).

lmkiln compare book.txt --out study --variant baseline \\
    --variant values:plugin=examples/value_residual.py \\
    --variant mostly-first:plugin=examples/value_residual.py,plugin.start=0.9
"""

import torch

import lmkiln.nn

SETTINGS = {"start": 0.5}  # the first layer's share, before training


class Attention(lmkiln.nn.Attention):
    def __init__(self, spec, layer):
        super().__init__(spec, layer)
        if layer > 0:
            self.share = torch.nn.Parameter(torch.tensor([SETTINGS["start"]]))

    def forward(self, x, context):  # (batch, time, width), after the norm
        queries, keys, values, *gates = self.project(x)
        if self.layer == 0:
            context.store["values"] = values
        else:
            values = values + self.share * (context.store["values"] - values)
        return self.attend(context, queries, keys, values, *gates)
