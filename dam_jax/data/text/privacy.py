"""Decides which words may be stored outside their text, in a run's vocabularies or in a sketch.

An address or a long number is never stored, however often it occurs. Any other word is stored once enough texts contain
it, of which at least two are independent: neither is a copy or a quotation of the other.
"""

import functools
import ipaddress
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Literal

MIN_ROWS = 3
# A run resumes under the rule that it began with, because its checkpoints have parameters for each word allowed then.
Rule = Literal[1, 2]
NEWEST: Rule = 2

# The lookbehinds and possessive quantifiers prevent backtracking, so the search takes linear time.
_IDENTIFIER = re.compile(
    r"""(?:[a-z]{2,9}://|\bwww\.)\S+                                                # a link
      | (?<![\w.+%'-])[\w.+%'-]*+@[\w.-]+                                           # an e-mail address or a handle
      | (?<![\w.-])(?:[\w-]++\.)+(?:(?:com|org|net|edu|gov|io|info|de|uk|fr)\b(?:/\S*)?|[a-z]{2,6}/\S+)  # a domain
      | (?<![a-z_\d])(?:[a-z_]*+\d){5}[a-z_\d]*+(?:[ .()/–-]{1,2}\d+)*              # a word with five digits or more
      | \d(?:[ \u00a0.()/–-]{0,2}\d){6,}                                            # seven digits or more, in groups
      | \b\d{1,3}(?:\.\d{1,3}){3}\b                                                 # an IP address""",
    re.IGNORECASE | re.VERBOSE,
)
_MAY_HAVE_IDENTIFIER = re.compile(r"[\d@]|[.:][\w:/]")  # a fast prefilter, which most texts fail
_MAY_BE_AN_ADDRESS = re.compile(
    r"(?<![\w.+%'@-])(?<!://)(?:[\w.+%'-]++@)?(?P<host>[\w-]++(?:\.[\w-]++)++)(?P<port>:\d{2,5}\b)?(?:[/?#]\S+)?"
)
_MAY_BE_AN_IP = re.compile(r"(?<![\w:])[\da-f]*+(?::[\da-f]*+){2,}+(?:\.\d++)*+", re.IGNORECASE)
_PRIVATE_SUFFIXES = "local", "localdomain", "internal", "intranet", "lan", "home", "corp", "test", "example", "invalid"
_QUOTED = re.compile(r"^[ \t]*>.*|^(?:-+ ?(?:Original|Forwarded) message|On .{1,200} wrote:$)(?s:.*)", re.I | re.M)
_LETTERS = re.compile(r"\w+")
_SENTENCE = re.compile(r".+?(?:[.!?](?=\s)|(?=\s>)|\Z)", re.DOTALL)
_MIN_QUOTATION_WORDS = 5  # two texts that share a sentence this long are assumed to have copied it


@functools.cache
def _public_suffixes() -> Any:
    """Uses the Public Suffix List that tldextract ships, with no download and no cache on disk."""
    import tldextract

    return tldextract.TLDExtract(cache_dir=None, suffix_list_urls=(), extra_suffixes=_PRIVATE_SUFFIXES)


def _redact_address(found: re.Match[str]) -> str:
    is_run_on = re.fullmatch(r"\w+\.[A-Z][a-z]+", found[0])  # as in "Really.It is"
    return " " if found["port"] or (not is_run_on and _public_suffixes()(found["host"][-253:]).suffix) else found[0]


def _redact_ip(found: re.Match[str]) -> str:
    try:
        return " " if ipaddress.ip_address(re.sub(r"(?<!:):$", "", found[0])) else found[0]
    except ValueError:
        return found[0]


def without_identifiers(text: str, rule: Rule = NEWEST) -> str:
    """Replaces each address and long number with a space.

    Rule 2 adds IPv6 addresses and all public suffixes. It still applies rule 1's pattern for domains, which catches
    what the suffix list does not, such as Example.Com or a path after an unknown suffix.
    """
    if not _MAY_HAVE_IDENTIFIER.search(text):
        return text
    if rule > 1:
        text = _MAY_BE_AN_ADDRESS.sub(_redact_address, _MAY_BE_AN_IP.sub(_redact_ip, text))
    return _IDENTIFIER.sub(" ", text)


class SharedWords:
    """Collects, in one pass, the words that occur in two independent texts."""

    def __init__(self, tokenize: Callable[[str], Iterable[str]]) -> None:
        self.words, self._tokenize = set[str](), tokenize
        # For each word seen in only one text so far, the hashes of that text and of its sentences.
        self._first: dict[str, frozenset[int]] = {}

    def add(self, text: str, words: Iterable[str]) -> None:
        """`words` are the text's words, without its identifiers."""
        if not (unshared := set(words) - self.words):
            return
        unquoted = _QUOTED.sub("", text)
        sentences = _SENTENCE.findall(unquoted)
        spellings = [tuple(_LETTERS.findall(sentence.casefold())) for sentence in sentences]
        whole = hash(tuple(itertools.chain(*spellings)))
        sources = [hash(each) if len(each) >= _MIN_QUOTATION_WORDS else whole for each in spellings]
        hashes = frozenset((whole, *sources))
        for sentence, source in zip(sentences, sources):
            in_sentence = unshared if sentence == text else unshared.intersection(self._tokenize(sentence))
            for word in in_sentence - self.words:
                if source not in self._first.setdefault(word, hashes):
                    self.words.add(word)
                    del self._first[word]


def common_words(
    rows: Iterable[str], tokenize: Callable[[str], Iterable[str]], min_rows: int = MIN_ROWS, rule: Rule = NEWEST
) -> set[str]:
    """Returns the words that occur in at least `min_rows` rows. Unless that is 1, two of them must be independent."""
    if rule == 1:
        return _common_words_by_rule_1(rows, tokenize, min_rows)
    counts, shared = Counter[str](), SharedWords(tokenize)
    for row, copies in Counter(rows).items():
        words = set(tokenize(without_identifiers(row, rule)))
        shared.add(row, words)
        counts.update(dict.fromkeys(words, copies) if copies > 1 else words)  # counting a set is faster
    return {word for word, count in counts.items() if count >= min_rows and (word in shared.words or min_rows < 2)}


def _common_words_by_rule_1(rows: Iterable[str], tokenize: Callable[[str], Iterable[str]], min_rows: int) -> set[str]:
    """Under rule 1, any two rows that differ in more than their spacing are independent."""
    counts, distinct_counts = Counter[str](), Counter[str]()
    for row, copies in Counter(" ".join(row.split()) for row in rows).items():
        words = set(tokenize(without_identifiers(row, 1)))
        distinct_counts.update(words)
        counts.update(dict.fromkeys(words, copies))
    return {word for word, count in counts.items() if count >= min_rows and (distinct_counts[word] > 1 or min_rows < 2)}
