"""From learnt token embeddings to words. It reads no record, and so costs no privacy."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.models.encoders.text import TextEncoder
from privateset.models.probe import Probe
from privateset.models.textcnn import Standardised

# Words that are tried in the encoder for each place in a text.
SHORTLIST = 8
# What all the samples have in common counts for this much less, since it does not tell the classes apart.
COMMON = 0.5


def _spelt(encoder: TextEncoder, choices: Tensor) -> list[str]:
    return [" ".join(encoder.words[1][word] for word in row) for row in choices.tolist()]


@torch.no_grad()
def nearest_words(encoder: TextEncoder, samples: Tensor) -> list[str]:
    """Each token's nearest whole word by angle, with no word twice in a text.

    The samples' mean token is taken out first, or most would be decoded to "the" and "of".
    """
    table = Standardised(encoder.table)
    words = F.normalize(table.table[encoder.words[0]])
    choices = torch.zeros(len(samples), 0, dtype=torch.int64, device=words.device)
    for tokens in (samples - samples.mean((0, 1))).unbind(1):
        best = [
            (part @ words.T).scatter(1, used, -torch.inf).argmax(1)
            for part, used in zip(tokens.split(512), choices.split(512), strict=True)
        ]
        choices = torch.cat([choices, torch.cat(best)[:, None]], dim=1)
    return _spelt(encoder, choices)


@torch.no_grad()
def fitting_words(encoder: TextEncoder, samples: Tensor, classes: int, on_word: Callable[[], object]) -> list[str]:
    """Texts whose features stand in for the samples', built a word at a time.

    A class's goal lies from the samples' mean along its weights in their probe, as far as its own samples do. Their
    plain mean would lose what the probe learns from the spread within classes. The texts are written in turn, each so
    that their features' sum points at the goal, so a later one makes up for what the earlier ones missed. Words that
    lean the right way on their own are shortlisted.
    """
    ids, length, each = encoder.words[0], samples.shape[1], torch.arange(classes)
    alone = encoder.of_tokens(ids[:, None], quick=True)
    alone -= alone.mean(0)
    targets = encoder.of_embeddings(samples)
    spc = len(targets) // classes
    probe = Probe.fitted(targets, each.repeat_interleave(spc), classes)
    reach = (targets.view(classes, spc, -1).mean(1) - probe.centre).norm(dim=1, keepdim=True)
    common = COMMON * probe.centre
    goal = F.normalize(probe.centre - common + reach * F.normalize(probe.head[:-1].T))
    written, texts = torch.zeros(classes, encoder.width), []
    for _ in range(spc):
        words, total = torch.zeros(classes, 0, dtype=torch.int64), written
        for _ in range(length):
            reached = F.normalize(total)
            missing = goal - (goal * reached).sum(1, keepdim=True) * reached
            shortlist = (missing @ alone.T).scatter(1, words, -torch.inf).topk(SHORTLIST).indices
            tried = torch.cat([words[:, None].expand(-1, SHORTLIST, -1), shortlist[..., None]], dim=2)
            features = encoder.of_tokens(ids[tried.flatten(0, 1)], quick=True).view(classes, SHORTLIST, -1)
            totals = written[:, None] + features - common
            best = F.cosine_similarity(totals, goal[:, None], dim=2).argmax(1)
            words, total = tried[each, best], totals[each, best]
            on_word()
        written = total
        texts.append(words)
    return _spelt(encoder, torch.stack(texts, dim=1).flatten(0, 1))
