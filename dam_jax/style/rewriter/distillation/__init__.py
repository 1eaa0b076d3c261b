"""Pairs for the student, from labelled sentences that have none.

`drafting` has the `teacher` write rewrites, and `vetting` keeps those that the classifier of `margins` and a measure
of content accept. `lessons` turns the pairs into what the student trains on, and `choosing` ranks what it then writes.
"""
