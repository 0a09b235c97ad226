"""How many invented names the screen withholds, and how many other words it keeps, in real texts.

Usage: python experiments/names.py TABLE.csv [--seed 0]

Each name is put into 50 of the table's texts. It counts as withheld if neither of its words could then be a term. The
table's own words count as kept if they still could. A term needs 20 texts here, as it does at about ε = 4.
"""

import argparse
import json
import random
from collections import Counter
from collections.abc import Callable, Iterable

from faker import Faker

from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import read_text
from privateset.methods.text.screen import Screen
from privateset.methods.text.terms import READ_CHARACTERS, content_words

NAMES = 200
TEXTS_PER_NAME = 50
TEXTS_PER_TERM = 20
LOCALES = ("en_US", "en_GB", "en_IN", "de_DE", "es_MX", "fr_FR", "it_IT", "pl_PL", "tr_TR", "pt_BR")
PLACES = (
    "{text} Thanks, {name}",
    "Hi, this is {name}. {text}",
    "{text} The account is under {name}.",
    "{name} told me to write. {text}",
    "{text} I was sending it to {name} yesterday.",
)


def made_up_name(chance: random.Random) -> str:
    """Two words that are on no list."""

    def word() -> str:
        starts = ("b", "br", "d", "f", "gl", "k", "m", "n", "pr", "st", "th", "v", "z")
        syllables = (chance.choice(starts) + chance.choice("aeiou") for _ in range(chance.randint(2, 3)))
        return ("".join(syllables) + chance.choice(("th", "ck", "nd", "x", "sh"))).capitalize()

    return f"{word()} {word()}"


def usual_name(chance: random.Random) -> str:
    """A first name and a surname of one country. They are drawn from the lists that the screen uses."""
    faker = Faker(chance.choice(LOCALES))
    faker.seed_instance(chance.random())
    return f"{faker.first_name()} {faker.last_name()}"


def _common_words(texts: Iterable[str]) -> set[str]:
    counts = Counter(word for text in texts for word in content_words(text))
    return {word for word, count in counts.items() if count >= TEXTS_PER_TERM}


def possible_terms(texts: Iterable[str], screen: Screen) -> set[str]:
    return set(filter(screen.passes, _common_words(screen.without_names(text[:READ_CHARACTERS]) for text in texts)))


def share_withheld(texts: list[str], name_from: Callable[[random.Random], str], lower_case: bool, seed: int) -> float:
    chance = random.Random(seed)
    screen = Screen()
    withheld = 0
    for _ in range(NAMES):
        name = name_from(chance)
        written = name.lower() if lower_case else name
        hosts = chance.sample(texts, TEXTS_PER_NAME)
        planted = [chance.choice(PLACES).format(text=text[:500], name=written) for text in hosts]
        withheld += possible_terms(planted, screen).isdisjoint(content_words(name))
    return withheld / NAMES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    texts = list(read_text(args.table, ReadOptions(no_labels=True)).texts)
    words = _common_words(texts)
    lost = sorted(words - possible_terms(texts, Screen()))
    result = {"words": len(words), "kept": 1 - len(lost) / len(words), "lost": lost}
    for kind, name_from in (("usual", usual_name), ("made up", made_up_name)):
        result[f"{kind}, withheld"] = share_withheld(texts, name_from, False, args.seed)
        result[f"{kind}, in lower case, withheld"] = share_withheld(texts, name_from, True, args.seed)
    print(json.dumps(result, ensure_ascii=False, indent=2))


if __name__ == "__main__":
    main()
