"""Gradient steps that never write a new weight matrix.

A layer that saw inputs X and got output cotangents D has the gradient XᵀD, so after a step of size a

    x (W − a XᵀD)  =  x W − a (x Xᵀ) D

`trace` finds the leaves of a loss for which that holds, `gradients` returns their X and D, and `evaluate` runs
the loss as if the steps had been taken. Both take the losses that `together` has grouped.
"""

from dam_kernels.factored.analysis import Program, Use, obstacles, trace
from dam_kernels.factored.evaluation import evaluate, gradients
from dam_kernels.factored.interpreter import Weight
from dam_kernels.factored.trunks import Losses, together
from dam_kernels.factored.updates import Update, join, reserve, write

__all__ = [
    "Losses",
    "Program",
    "Update",
    "Use",
    "Weight",
    "evaluate",
    "gradients",
    "join",
    "obstacles",
    "reserve",
    "together",
    "trace",
    "write",
]
