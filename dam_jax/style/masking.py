"""Names, addresses, links, handles and hashtags are not style. No system sees them, so none can rewrite them.

Each is hidden behind a placeholder such as "x1", which is no lexical word, and is put back afterwards.
"""

import itertools
import re
from collections.abc import Callable, Container, Iterator, Sequence

from dam_jax.data.text import words
from dam_jax.data.text.words import Edit, Word
from dam_jax.style import detokenization
from dam_jax.style.casing import Casing, is_one_capital

# The bounds keep the search linear in a line without spaces.
_ADDRESS = re.compile(
    r"""(?<![\w.+-])(?:
        (?:[a-z]{2,9}://|www\.)\S*[^\s.,;:!?)"'’”]                                    # a link
      | [\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63}){1,8}                               # an e-mail address
      | (?:[\w-]{1,63}\.){1,8}(?:com|org|net|edu|gov|io)\b(?:/\S*[^\s.,;:!?)"'’”])?   # a bare domain
    ) | (?<![\w@\#*$%!&])[@\#]\w+                                                     # a handle or a hashtag""",
    re.IGNORECASE | re.VERBOSE,
)
_OPENS_A_CLAUSE = frozenset(':"“‘(-–—!?')  # a capital after one of these does not have to be a name
_MIN_TITLE_LENGTH = 2  # in words; the capitals in a title do not indicate names


class MaskedLine:
    """A line's words, with a single placeholder word for each span that must stay as it is."""

    def __init__(self, line: str, style_words: Container[str] = (), casing: Casing | None = None) -> None:
        """With a `casing`, the words keep their capitals. Without one, they are lower-cased."""
        self.words: list[Word] = []
        self.spellings: dict[str, str] = {}  # what each placeholder stands for
        plain = words.split(line)
        is_no_name = detokenization.is_pronoun if casing is None else is_one_capital
        names = set(_in_names(line, plain, is_no_name)) if casing is None or casing.marks_names else set()
        kept = {*_in_addresses(line, plain), *_without_style(plain, names, style_words)}
        shown = plain if casing is None else _normalised(line, casing)
        own_keys, hidden = {word.key for word in plain}, []
        unused = (key for number in range(1, 2 * len(plain) + 1) if (key := f"x{number}") not in own_keys)
        for position, word in enumerate(plain):
            if position not in kept:
                self.words.append(shown[position])
            elif position - 1 in kept:
                self.words[-1] = self.words[-1]._replace(end=word.end)
            else:
                hidden.append(len(self.words))
                self.words.append(word._replace(key=next(unused)))
        for word in (self.words[place] for place in hidden):
            self.spellings[word.key] = line[word.start : word.end]

    def survives(self, piece: range, edits: Sequence[Edit]) -> bool:
        """Whether edits to the words of `piece`, counted from its start, leave its placeholders there, in order."""
        before = [self.words[position].key for position in piece]
        after = words.edited(before, edits)
        return list(filter(self.spellings.__contains__, before)) == list(filter(self.spellings.__contains__, after))


def _normalised(line: str, casing: Casing) -> list[Word]:
    cased = words.split(line, cased=True)
    firsts = {detokenization.first_word(cased, sentence) for sentence in words.sentences(line, cased)}
    return [word._replace(key=casing.normalised(word.key, position in firsts)) for position, word in enumerate(cased)]


def _in_addresses(line: str, plain: Sequence[Word]) -> Iterator[int]:
    spans = (found.span() for found in _ADDRESS.finditer(line))
    span = next(spans, None)
    for position, word in enumerate(plain):
        while span and span[1] <= word.start:
            span = next(spans, None)
        if span and span[0] < word.end:
            yield position


def _without_style(plain: Sequence[Word], names: set[int], style_words: Container[str]) -> Iterator[int]:
    """The positions that really are names.

    Capitalised words that end in a style word are emphasis, as in "Really Terrible", but not "Great Wall" or "Dr.
    Love".
    """
    for _, numbered in itertools.groupby(enumerate(sorted(names)), lambda each: each[1] - each[0]):
        run = [position for _, position in numbered]
        if plain[run[-1]].key not in style_words or plain[run[0] - 1].key == ".":
            yield from run
        else:
            yield from (position for position in run if plain[position].key not in style_words)


def _in_names(line: str, plain: Sequence[Word], is_no_name: Callable[[str], bool]) -> Iterator[int]:
    """The positions of capitalised words inside a sentence that is no title. A word in all capitals is emphasis."""
    for sentence in words.sentences(line, plain):
        lexical = [position for position in sentence if words.is_lexical(plain[position].key)]
        spellings = {position: line[plain[position].start : plain[position].end] for position in lexical}
        capitalised = [position for position in lexical if spellings[position][0].isupper()]
        if len(lexical) >= _MIN_TITLE_LENGTH and len(capitalised) >= detokenization.TITLE_CASE_SHARE * len(lexical):
            continue
        for position in capitalised:
            opens = position == lexical[0] or plain[position - 1].key in _OPENS_A_CLAUSE
            if not (opens or is_no_name(spellings[position]) or spellings[position].isupper()):
                yield position
