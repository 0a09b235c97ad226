"""How a text is cut into terms. A *term* is a word, or a phrase of two words with a space between them."""

import unicodedata
from collections.abc import Container, Mapping, Sequence

import regex

READ_CHARACTERS = 10_000  # Only this many of a record's characters are searched for terms.
MAX_WORD_LENGTH = 30

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
# In scripts that have no spaces, each character stands for a word.
_WORD = regex.compile(rf"[{_UNSPACED}]\p{{M}}*|[^\W_{_UNSPACED}]+(?:'[^\W_{_UNSPACED}]+)?")
_SPACE_IN_UNSPACED = regex.compile(rf"(?<=[{_UNSPACED}]\p{{M}}*) (?=[{_UNSPACED}])")
# English words that tell nothing of a text's subject. Those of other languages are found by the first histogram.
_ENGLISH_FILLERS = """
    a an the i me my you your we our us he she his her him they them their it its is are was were be been being am do
    does did have has had can could will would should to of in on at for with by from as and or but if so that this
    these those there please i'm i've i'd i'll it's that's there's s t n't
"""
FILLERS = frozenset(_ENGLISH_FILLERS.split())


def words_of(text: str) -> list[str]:
    """All the words of a text, in lower case and in one Unicode form."""
    return _WORD.findall(unicodedata.normalize("NFKC", text).lower().replace("’", "'"))


def first_words(text: str) -> list[str]:
    """The words in the part of a record that is read."""
    return words_of(text[:READ_CHARACTERS])


def is_content_word(word: str) -> bool:
    return word not in FILLERS and len(word) <= MAX_WORD_LENGTH and any(map(str.isalpha, word))


def content_words(text: str) -> list[str]:
    """A record's words, each once and in order, without fillers and numbers."""
    return [word for word in dict.fromkeys(first_words(text)) if is_content_word(word)]


def terms_in(text: str, terms: Container[str]) -> list[str]:
    """A record's words that are among `terms`, each once.

    Phrases are not counted. They would split their words' counts, and so hide those in the noise.
    """
    return [word for word in dict.fromkeys(first_words(text)) if word in terms]


def is_phrase(term: str) -> bool:
    return " " in term


def as_written(term: str) -> str:
    """The term without the spaces that its script does not have."""
    return _SPACE_IN_UNSPACED.sub("", term)


def joined(words: Sequence[str], phrases: Sequence[str]) -> list[str]:
    """The words, each once, with those that make phrases put together."""
    runs = [[word] for word in dict.fromkeys(words)]
    for phrase in phrases:
        first, second = phrase.split()
        left = next((run for run in runs if run[-1] == first), None)
        if left is None:
            continue
        right = next((run for run in runs if run[0] == second and run is not left), None)
        if right is not None:
            runs.remove(right)
            left.extend(right)
    return [" ".join(run) for run in runs]


def partners(phrases: Sequence[str], shares: Mapping[str, float]) -> dict[str, str]:
    """For each character of a script without spaces, the neighbour in `phrases` that has the largest share.

    One such character alone is seldom a word.
    """
    candidates = []
    for phrase in phrases:
        if " " not in as_written(phrase):
            first, second = phrase.split()
            candidates.append((shares.get(second, 0), first, second))
            candidates.append((shares.get(first, 0), second, first))
    # In this order, a neighbour with a larger share replaces one with a smaller.
    return {character: neighbour for share, character, neighbour in sorted(candidates) if share}
