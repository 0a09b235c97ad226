"""The transfer set of a release of text: its own texts, and lists of words from each class's pool."""

import random
from collections.abc import Sequence
from itertools import islice

import torch

from privateset.methods.text.screen import Screen
from privateset.methods.text.terms import content_words, is_phrase
from privateset.methods.text.word_lists import default_count, word_lists
from privateset.methods.text.word_pools import Candidates, Pool, choose_pools, only
from privateset.migrations.releases import withheld_names
from privateset.models.text_head import TextHead
from privateset.releases.teacher import Teacher
from privateset.releases.transfer_set import TransferRequest, TransferSet
from privateset.system.bar import bar
from privateset.system.errors import InputError

TEXTS_AT_ONCE = 1000
WHAT_LISTS_ARE = (
    "The texts are lists of words for a model to learn the teacher from, and not for people to read. Only the words "
    "listed as terms in recipe.json were found in the records. The others are from a public vocabulary, and are no "
    "evidence of what any record says."
)


def text_transfer_set(teacher: Teacher, request: TransferRequest) -> TransferSet:
    """Texts for a student to learn the teacher from, with the teacher's logits."""
    coreset = teacher.coreset
    pools = coreset.spec.settings.word_pools or _pools_of_own_words(teacher)
    screen = _screen(teacher, pools, request)
    pools = only(pools, lambda word: screen.fault(word) is None)
    own_texts = [text for text in coreset.texts or () if text and screen.fault(text) is None]

    count = request.samples or len(own_texts) + default_count(len(pools))
    texts = own_texts[:: max(1, -(-2 * len(own_texts) // count))]
    lists = (screen.cleaned(text) for text in word_lists(pools, random.Random(request.seed)))
    texts += islice(lists, count - len(texts))
    if not texts:
        raise InputError("No word of the release passes the screen. Shorten --block, or give words with --allow.")

    logits = []
    with bar("Labelling", len(texts), request.progress) as progress:
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            logits.append(teacher.logits(texts[start : start + TEXTS_AT_ONCE]))
            progress.update(len(logits[-1]))
    return TransferSet(torch.cat(logits), texts=texts, settings={"texts": WHAT_LISTS_ARE})


def _pools_of_own_words(teacher: Teacher) -> list[Pool]:
    """Pools for a release that stores none. It does not say what was blocked, so they have only words that it holds."""
    coreset = teacher.coreset
    terms = [term for term in coreset.spec.settings.terms if not is_phrase(term)]
    words = [word for text in coreset.texts or () for word in content_words(text)]
    head = teacher.predictor(None, None, None)
    assert isinstance(head, TextHead)
    return choose_pools(Candidates(terms, public=words), head.readers[0], teacher.weights["head.weight"], Screen())


def _screen(teacher: Teacher, pools: Sequence[Pool], request: TransferRequest) -> Screen:
    """A term that fails the usual screen was let through by the release's own `--allow`, and keeps its place."""
    spec = teacher.coreset.spec
    usual = Screen()
    allowed = list(request.allow)
    if withheld_names(spec.reader_version):
        allowed += [term for term in spec.settings.terms if not is_phrase(term) and usual.fault(term) is not None]
    return Screen(request.block, allowed, public=teacher.classes)
