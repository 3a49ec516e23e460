"""An architecture idea as a plug-in: let each MLP also see the token before.

    lmkiln compare book.txt --out study --variant baseline --variant shift:plugin=examples/token_shift.py
    lmkiln generate study/runs/shift/seed-0 "Once upon" --plugin examples/token_shift.py

Each class that a plug-in file defines takes the place of lmkiln's own. docs/reference/plugins.md lists them.
"""

import torch
import torch.nn.functional as F

import lmkiln.nn


class MLP(lmkiln.nn.MLP):
    """Weights that keep their names and shapes start from the same values as the baseline's."""

    def __init__(self, spec):
        super().__init__(spec)
        self.blend = torch.nn.Parameter(torch.linspace(-3, 3, spec.width))

    def forward(self, x):  # (batch, time, width), after the norm
        before = F.pad(x, (0, 0, 1, -1))
        return super().forward(torch.lerp(x, before, self.blend.sigmoid().to(x.dtype)))
