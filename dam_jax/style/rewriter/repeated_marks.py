"""Runs of one punctuation mark, such as "..." and "!!!!!". A model loses count, and may repeat one to its length limit.

So it is shown a short run, and wherever it writes a run in that place, the source's run is put back.
"""

import difflib
import itertools
from collections.abc import Sequence

_MAX_SHOWN = 2  # enough to tell "!!" from "!", which a style may care about


def shortened(sentence: Sequence[str]) -> list[str]:
    return [word for run in _runs(sentence) for word in run[:_MAX_SHOWN]]


def restored(source: Sequence[str], written: Sequence[str]) -> list[str]:
    """Puts the source's runs back, except where the model turned a run into a single mark, or the reverse."""
    old, new = _runs(source), _runs(written)
    matcher = difflib.SequenceMatcher(None, [run[0] for run in old], [run[0] for run in new], autojunk=False)
    for old_first, new_first, size in matcher.get_matching_blocks():
        for place, run in enumerate(old[old_first : old_first + size], new_first):
            if len(run) > 1 and len(new[place]) > 1:
                new[place] = run
    return list(itertools.chain(*new))


def _runs(sentence: Sequence[str]) -> list[list[str]]:
    """Each word is a run by itself, even where it is repeated."""
    runs: list[list[str]] = []
    for word in sentence:
        if runs and runs[-1][0] == word and not word[0].isalnum():
            runs[-1].append(word)
        else:
            runs.append([word])
    return runs
