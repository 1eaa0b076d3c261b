"""Sequence-level distillation: makes pairs for the student from labelled sentences that have no rewrites.

`drafting` has the `teacher` write rewrites, and `filtering` keeps those with a high enough `style_margins` score and
content similarity. `augmentation` adds to the pairs. `selection` ranks the trained student's outputs, and `pruning`
undoes their needless edits.
"""
