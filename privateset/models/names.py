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

_WORD = regex.compile(r"\p{L}[\p{L}\p{M}]*(?:['’]\p{Lu}\p{L}+)?")
_EMAIL_NAME = regex.compile(r"(?<![\w.+-])[\w.+-]{1,64}(?=@[\w-]+\.\w)")
# Between the parts of one name stands a space, a hyphen or an underscore, and perhaps an initial or a particle.
_BETWEEN_PARTS = regex.compile(r"[-_]| +(?:(?:\p{Lu}\.?|van|von|de|del|der|den|da|di|la|le|al|el|bin|ibn) +){0,2}")
_TITLE = regex.compile(
    r"(?:\b(?:Mr|Mrs|Ms|Mx|Miss|Dr|Prof|mrs?|dr)\.?|(?i:\b(?:my|his|her|their) name(?: is|['’]s)|\bname ?:)) +$"
)
_GREETING = regex.compile(
    r"(?i)\b(?:dear|hi|hello|regards|sincerely|thanks|cheers|signed|this is|i am|i['’]m|named|called)[,:]?\s+$"
)
# A shorter word that is not written as a name is likelier to be an abbreviation.
MIN_LOWER_CASE_LETTERS = 4
MIN_UPPER_CASE_LETTERS = 5
_CALENDAR = """
    january february march april may june july august september october november december
    monday tuesday wednesday thursday friday saturday sunday
"""
_COMMON_LOCALES = ("en_US", "en_GB")


def plain_word(word: str) -> str:
    """In lower case and without accents, as the lists are searched."""
    letters = unicodedata.normalize("NFKD", word.casefold().replace("’", "'"))
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


@dataclass(frozen=True)
class _Lists:
    """`common_*` are the names that are usual in English, which count even where they are ordinary words too."""

    first: frozenset[str]
    last: frozenset[str]
    common_first: frozenset[str]
    common_last: frozenset[str]
    not_people: frozenset[str]


def _listed(locales: Sequence[str], kind: str) -> frozenset[str]:
    names: set[str] = set()
    for locale in locales:
        provider = importlib.import_module(f"faker.providers.person.{locale}").Provider
        for attribute, value in vars(provider).items():
            if kind in attribute and "names" in attribute and isinstance(value, tuple | list | dict):
                names.update(plain_word(name) for name in value if isinstance(name, str))
    return frozenset(names)


@cache
def _lists() -> _Lists:
    from faker.providers import address, person

    locales = [module.name for module in pkgutil.iter_modules(person.__path__)]
    countries = importlib.import_module(f"{address.__name__}.en").Provider.countries
    return _Lists(
        first=_listed(locales, "first"),
        last=_listed(locales, "last"),
        common_first=_listed(_COMMON_LOCALES, "first"),
        common_last=_listed(_COMMON_LOCALES, "last"),
        not_people=frozenset([*_CALENDAR.split(), *map(plain_word, countries)]),
    )


@cache
def _dictionary() -> Any:
    import spylls.hunspell

    return spylls.hunspell.Dictionary.from_files(f"{spylls.hunspell.__path__[0]}/data/en/en_US")


@lru_cache(maxsize=2**17)
def _in_dictionary(spelling: str) -> bool:
    return len(spelling) < 40 and bool(_dictionary().lookup(spelling))


@dataclass(frozen=True)
class _Word:
    start: int
    end: int
    written: str
    plain: str

    @property
    def is_capitalised(self) -> bool:
        if self.written.isupper():
            return len(self.written) >= MIN_UPPER_CASE_LETTERS
        return self.written[0].isupper()

    @property
    def is_ordinary(self) -> bool:
        return _in_dictionary(self.plain)

    @property
    def is_unknown(self) -> bool:
        """Whether the dictionary lacks it even as a place, a brand or an abbreviation."""
        return len(self.plain) > 2 and not _in_dictionary(self.plain.upper())

    @property
    def is_listed(self) -> bool:
        return self.plain in _lists().first or self.plain in _lists().last

    @property
    def is_name_alone(self) -> bool:
        """Whether it is a listed name and no ordinary word."""
        if not self.is_listed or self.plain in _lists().not_people or len(self.plain) < 3:
            return False
        long_enough = self.written.islower() and len(self.plain) >= MIN_LOWER_CASE_LETTERS
        return (self.is_capitalised or long_enough) and not self.is_ordinary

    @property
    def may_be_name(self) -> bool:
        """Whether it is a name where something beside it says that one stands here."""
        common = self.plain in _lists().common_first or self.plain in _lists().common_last
        return common or self.is_name_alone or self.is_unknown


def _are_one_name(first: _Word, second: _Word) -> bool:
    """For two words that stand together."""
    lists = _lists()
    if first.plain in lists.common_first and second.plain in lists.common_last:
        return True
    if first.is_capitalised and second.is_capitalised:
        if first.is_name_alone and first.plain in lists.first:
            return True
        return any(
            one.may_be_name and (other.may_be_name or not other.is_ordinary or (one.is_name_alone and other.is_listed))
            for one, other in ((first, second), (second, first))
        )
    if first.plain in lists.first and first.is_name_alone:
        return second.written.islower() and second.may_be_name
    return second.plain in lists.last and second.is_name_alone and first.plain in lists.common_first


def _are_greeted(before: str, first: _Word, second: _Word) -> bool:
    return bool(_GREETING.search(before)) and first.is_unknown and second.is_unknown


def _name_words(text: str, words: Sequence[_Word]) -> Iterator[_Word]:
    for index, word in enumerate(words):
        following = next((other for other in words[index + 1 : index + 4] if _is_part(other)), None)
        if following and not _BETWEEN_PARTS.fullmatch(text, word.end, following.start):
            following = None
        before = text[max(0, word.start - 20) : word.start]
        if _TITLE.search(before) and (word.may_be_name or (word.is_capitalised and word.is_listed)):
            yield word
            if following and following.may_be_name:
                yield following
        elif following and (_are_one_name(word, following) or _are_greeted(before, word, following)):
            yield from (word, following)
        elif word.is_name_alone:
            yield word


def _is_part(word: _Word) -> bool:
    """Whether a word can be a part of a name, and is no initial or particle."""
    return len(word.plain) > 1 and not _BETWEEN_PARTS.fullmatch(f" {word.written} ")


def name_spans(text: str, allowed: Container[str] = ()) -> list[tuple[int, int]]:
    """Where the words of people's names start and end, in order. `allowed` are plain words that are never names."""
    words = [_Word(*match.span(), match[0], plain_word(match[0])) for match in _WORD.finditer(text)]
    found = {word for word in _name_words(text, words) if word.plain not in allowed}
    for address in _EMAIL_NAME.finditer(text) if "@" in text else ():
        inside = (word for word in words if address.start() <= word.start < address.end())
        found.update(word for word in inside if word.may_be_name and word.plain not in allowed)
    return sorted((word.start, word.end) for word in found)


def is_full_name(name: str) -> bool:
    """Whether a label such as Adams_Ruth is a listed first name and a listed surname, in either order."""
    parts = [plain_word(part) for part in regex.split(r"[\s_,.^-]+", name.strip())]
    if len(parts) != 2:
        return False
    lists = _lists()
    for first, last in (parts, parts[::-1]):
        if first in lists.common_first and last in lists.common_last:
            return True
        if first in lists.first and last in lists.last and not (_in_dictionary(first) or _in_dictionary(last)):
            return True
    return False
