"""Finding people's names in a text, by public lists. Each text is judged alone.

The names are those that Faker lists for all its locales. The ordinary words are those of the SCOWL dictionary of
American English, which comes with spylls. A name that is on no list is known by its capitals or by a title before it.
"""

import importlib
import pkgutil
import unicodedata
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import regex

# Letters, perhaps with an apostrophe before a capital, as in O'Brien.
_WORD = regex.compile(r"\p{L}[\p{L}\p{M}]*(?:['’]\p{Lu}\p{L}+)?")
# The part of an email address before the @.
_EMAIL_NAME = regex.compile(r"(?<![\w.+-])[\w.+-]{1,64}(?=@[\w-]+\.\w)")
# Between the parts of one name stands a space, a hyphen or an underscore, and perhaps an initial or a particle.
_BETWEEN_PARTS = regex.compile(r"[-_]| +(?:(?:\p{Lu}\.?|van|von|de|del|der|den|da|di|la|le|al|el|bin|ibn) +){0,2}")
# What ends with one of these is followed by a name.
_TITLE = regex.compile(
    r"(?:\b(?:Mr|Mrs|Ms|Mx|Miss|Dr|Prof|mrs?|dr)\.?|(?i:\b(?:my|his|her|their) name(?: is|['’]s)|\bname ?:)) +$"
)
# What ends with one of these is often followed by a name.
_GREETING = regex.compile(
    r"(?i)\b(?:dear|hi|hello|regards|sincerely|thanks|cheers|signed|this is|i am|i['’]m|named|called)[,:]?\s+$"
)
# A title or a greeting is looked for in this many characters before a word.
_CONTEXT_CHARACTERS = 20
# The next part of a name is among this many following words, as two initials or particles may come first.
_WORDS_AHEAD = 3

# A shorter word is never taken for a name on its own.
MIN_NAME_LETTERS = 3
# A shorter word in lower case is likelier to be an abbreviation than a name.
MIN_LOWER_CASE_LETTERS = 4
# So is a shorter word in capitals.
MIN_UPPER_CASE_LETTERS = 5
# A longer word is not looked up in the dictionary.
_MAX_DICTIONARY_LETTERS = 39

# Several of these are first names too.
_MONTHS_AND_DAYS = """
    january february march april may june july august september october november december
    monday tuesday wednesday thursday friday saturday sunday
"""
_ENGLISH_LOCALES = ("en_US", "en_GB")


def plain_word(word: str) -> str:
    """Return a word in lower case and without accents, which is the form in which the lists are searched."""
    letters = unicodedata.normalize("NFKD", word.casefold().replace("’", "'"))
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


@dataclass(frozen=True)
class _NameLists:
    """The public lists, as plain words.

    Attributes:
        first: The first names of every locale.
        last: The surnames of every locale.
        common_first: The first names that are usual in English. They count even where they are ordinary words too.
        common_last: The surnames that are usual in English, which count likewise.
        not_people: Months, days and countries. Standing alone, they are not taken for names.
    """

    first: frozenset[str]
    last: frozenset[str]
    common_first: frozenset[str]
    common_last: frozenset[str]
    not_people: frozenset[str]


@cache
def _name_lists() -> _NameLists:
    from faker.providers import person  # Slow to import.
    from faker.providers.address.en import Provider as EnglishAddresses

    locales = [module.name for module in pkgutil.iter_modules(person.__path__)]
    countries = [plain_word(country) for country in EnglishAddresses.countries]
    return _NameLists(
        first=_faker_names(locales, "first"),
        last=_faker_names(locales, "last"),
        common_first=_faker_names(_ENGLISH_LOCALES, "first"),
        common_last=_faker_names(_ENGLISH_LOCALES, "last"),
        not_people=frozenset([*_MONTHS_AND_DAYS.split(), *countries]),
    )


def _faker_names(locales: Sequence[str], kind: str) -> frozenset[str]:
    """Collect the "first" or "last" names of these locales, which keep them in lists such as `first_names_female`."""
    names: set[str] = set()
    for locale in locales:
        provider = importlib.import_module(f"faker.providers.person.{locale}").Provider
        for attribute, value in vars(provider).items():
            if kind in attribute and "names" in attribute and isinstance(value, tuple | list | dict):
                names.update(plain_word(name) for name in value if isinstance(name, str))
    return frozenset(names)


@cache
def _dictionary() -> Any:
    """Load the dictionary. spylls has no annotations."""
    import spylls.hunspell

    return spylls.hunspell.Dictionary.from_files(f"{spylls.hunspell.__path__[0]}/data/en/en_US")


@lru_cache(maxsize=2**17)
def _in_dictionary(spelling: str) -> bool:
    return len(spelling) <= _MAX_DICTIONARY_LETTERS and bool(_dictionary().lookup(spelling))


@dataclass(frozen=True)
class _Word:
    """A word of a text: where it stands, how it is `written` there, and its `plain` form."""

    start: int
    end: int
    written: str
    plain: str

    @property
    def is_capitalised(self) -> bool:
        """Whether the word is written as a name would be."""
        if self.written.isupper():
            return len(self.written) >= MIN_UPPER_CASE_LETTERS
        return self.written[0].isupper()

    @property
    def is_ordinary(self) -> bool:
        """Whether the dictionary has the word in lower case."""
        return _in_dictionary(self.plain)

    @property
    def is_unknown(self) -> bool:
        """Whether the dictionary lacks the word even as a place, a brand or an abbreviation."""
        # A word in capitals matches an entry of any case.
        return len(self.plain) >= MIN_NAME_LETTERS and not _in_dictionary(self.plain.upper())

    @property
    def is_initial_or_particle(self) -> bool:
        return len(self.plain) <= 1 or bool(_BETWEEN_PARTS.fullmatch(f" {self.written} "))

    @property
    def is_listed(self) -> bool:
        """Whether the word is a first name or a surname in any locale."""
        return self.plain in _name_lists().first or self.plain in _name_lists().last

    @property
    def is_name_alone(self) -> bool:
        """Whether the word is a name whatever stands beside it: it is listed, and is no ordinary word."""
        if not self.is_listed or self.plain in _name_lists().not_people or len(self.plain) < MIN_NAME_LETTERS:
            return False
        is_long_lower_case = self.written.islower() and len(self.plain) >= MIN_LOWER_CASE_LETTERS
        return (self.is_capitalised or is_long_lower_case) and not self.is_ordinary

    @property
    def may_be_name(self) -> bool:
        """Whether the word is a name where something beside it says that a name stands here."""
        is_common = self.plain in _name_lists().common_first or self.plain in _name_lists().common_last
        return is_common or self.is_name_alone or self.is_unknown


def name_spans(text: str, allowed: Container[str] = ()) -> list[tuple[int, int]]:
    """Return where each word of a person's name starts and ends, in order. The plain words `allowed` never count."""
    words = [_Word(match.start(), match.end(), match[0], plain_word(match[0])) for match in _WORD.finditer(text)]
    names = {*_names_in_prose(text, words), *_names_in_email_addresses(text, words)}
    return sorted((word.start, word.end) for word in names if word.plain not in allowed)


def _names_in_prose(text: str, words: Sequence[_Word]) -> Iterator[_Word]:
    for index, word in enumerate(words):
        following = _next_part(text, word, words[index + 1 : index + 1 + _WORDS_AHEAD])
        before = text[max(0, word.start - _CONTEXT_CHARACTERS) : word.start]
        if _is_titled(before, word):
            yield word
            if following and following.may_be_name:
                yield following
        elif following and (_are_one_name(word, following) or _are_greeted(before, word, following)):
            yield word
            yield following
        elif word.is_name_alone:
            yield word


def _names_in_email_addresses(text: str, words: Sequence[_Word]) -> Iterator[_Word]:
    if "@" not in text:
        return
    for address in _EMAIL_NAME.finditer(text):
        for word in words:
            if address.start() <= word.start < address.end() and word.may_be_name:
                yield word


def _next_part(text: str, word: _Word, words_ahead: Sequence[_Word]) -> _Word | None:
    """Return the word that stands where the next part of a name would, if `word` began one."""
    for candidate in words_ahead:
        if candidate.is_initial_or_particle:
            continue
        if _BETWEEN_PARTS.fullmatch(text, word.end, candidate.start):
            return candidate
        return None
    return None


def _is_titled(before: str, word: _Word) -> bool:
    """Whether `word` is a name by the title that ends the text `before` it."""
    if not _TITLE.search(before):
        return False
    return word.may_be_name or (word.is_capitalised and word.is_listed)


def _are_greeted(before: str, first: _Word, second: _Word) -> bool:
    """Whether two words that no dictionary has follow a greeting."""
    return bool(_GREETING.search(before)) and first.is_unknown and second.is_unknown


def _are_one_name(first: _Word, second: _Word) -> bool:
    """Whether two words that stand together are the parts of one name."""
    lists = _name_lists()
    if first.plain in lists.common_first and second.plain in lists.common_last:
        return True

    starts_with_first_name = first.plain in lists.first and first.is_name_alone
    if first.is_capitalised and second.is_capitalised:
        return starts_with_first_name or _completes_name(first, second) or _completes_name(second, first)
    if starts_with_first_name:
        return second.written.islower() and second.may_be_name

    ends_with_surname = second.plain in lists.last and second.is_name_alone
    return ends_with_surname and first.plain in lists.common_first


def _completes_name(word: _Word, neighbour: _Word) -> bool:
    """For two capitalised words: whether `word` may be a name, and `neighbour` could be the rest of it."""
    if not word.may_be_name:
        return False
    if neighbour.may_be_name or not neighbour.is_ordinary:
        return True
    return word.is_name_alone and neighbour.is_listed


def is_full_name(name: str) -> bool:
    """Whether a label such as Adams_Ruth is a listed first name and a listed surname, in either order."""
    parts = [plain_word(part) for part in regex.split(r"[\s_,.^-]+", name.strip())]
    if len(parts) != 2:
        return False
    return _are_first_and_last_name(parts[0], parts[1]) or _are_first_and_last_name(parts[1], parts[0])


def _are_first_and_last_name(first: str, last: str) -> bool:
    lists = _name_lists()
    if first in lists.common_first and last in lists.common_last:
        return True
    are_listed = first in lists.first and last in lists.last
    return are_listed and not _in_dictionary(first) and not _in_dictionary(last)
