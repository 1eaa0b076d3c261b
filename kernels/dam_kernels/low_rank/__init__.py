"""Gradient steps as low-rank updates, which never materialise a new weight matrix.

A layer that saw inputs X and got output cotangents D has the gradient XᵀD, so after a step of size a

    x (W − a XᵀD)  =  x W − a (x Xᵀ) D

`trace` finds the leaves of a loss for which that holds, `gradients` returns their X and D, and `evaluate` runs
the loss as if the steps had been taken. Both take the losses that `together` has grouped. A `Basis` keeps a
leaf's factors from step to step.
"""

from dam_kernels.low_rank.analysis import Program, Use, analyse, obstacles, trace
from dam_kernels.low_rank.bases import Basis
from dam_kernels.low_rank.evaluation import Gradients, Point, as_constants, evaluate, gradients
from dam_kernels.low_rank.prefixes import LossGroup, together
from dam_kernels.low_rank.updates import Update, join_entries, reserve, squared_norm, write
from dam_kernels.low_rank.views import Cut

__all__ = [
    "Basis",
    "Cut",
    "Gradients",
    "LossGroup",
    "Point",
    "Program",
    "Update",
    "Use",
    "analyse",
    "as_constants",
    "evaluate",
    "gradients",
    "join_entries",
    "obstacles",
    "reserve",
    "squared_norm",
    "together",
    "trace",
    "write",
]
