"""From learnt token embeddings to words. It reads no record, and so costs no privacy."""

from collections.abc import Callable, Sequence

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
# What a word gains for being from the records, in deviations of the shortlist's fit.
PREFERENCE = 1.0
_WORD_TOKENS = 4


def _spelt(words: Sequence[str], choices: Tensor) -> list[str]:
    return [" ".join(words[word] for word in row) for row in choices.tolist()]


@torch.no_grad()
def nearest_words(encoder: TextEncoder, samples: Tensor, allowed: Sequence[str]) -> list[str]:
    """Each token's nearest `allowed` word by angle, with no word twice in a text.

    The samples' mean token is taken out first, or most would be decoded to "the" and "of".
    """
    table = Standardised(encoder.table)
    ids = dict(zip(encoder.words[1], encoder.words[0].tolist(), strict=True))
    words = F.normalize(table.table[[ids[word] for word in allowed]])
    choices = torch.zeros(len(samples), 0, dtype=torch.int64, device=words.device)
    for tokens in (samples - samples.mean((0, 1))).unbind(1):
        best = [
            (part @ words.T).scatter(1, used, -torch.inf).argmax(1)
            for part, used in zip(tokens.split(512), choices.split(512), strict=True)
        ]
        choices = torch.cat([choices, torch.cat(best)[:, None]], dim=1)
    return _spelt(allowed, choices)


@torch.no_grad()
def fitting_words(
    encoder: TextEncoder,
    samples: Tensor,
    classes: int,
    found: Sequence[str],
    public: Sequence[str],
    on_word: Callable[[], object],
) -> list[str]:
    """Texts whose features stand in for the samples', built a word at a time.

    A class's goal lies from the samples' mean along its weights in their probe, as far as its own samples do. Their
    plain mean would lose what the probe learns from the spread within classes. The texts are written in turn, each so
    that their features' sum points at the goal, so a later one makes up for what the earlier ones missed. Words that
    lean the right way on their own are shortlisted: half from those `found` in the records, which are then preferred,
    and half from the `public` ones.
    """
    spelt, length, each = list(dict.fromkeys([*found, *public])), samples.shape[1], torch.arange(classes)
    alone = encoder.of_tokens(encoder.tokens(spelt, _WORD_TOKENS), quick=True)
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
            lean = (missing @ alone.T).scatter(1, words, -torch.inf)
            own = lean[:, : len(found)].topk(max(0, min(SHORTLIST // 2, len(found) - words.shape[1]))).indices
            shortlist = torch.cat([own, lean.scatter(1, own, -torch.inf).topk(SHORTLIST - own.shape[1]).indices], dim=1)
            tried = torch.cat([words[:, None].expand(-1, SHORTLIST, -1), shortlist[..., None]], dim=2)
            tokens = encoder.tokens(_spelt(spelt, tried.flatten(0, 1)), _WORD_TOKENS * length)
            totals = written[:, None] + encoder.of_tokens(tokens, quick=True).view(classes, SHORTLIST, -1) - common
            fit = F.cosine_similarity(totals, goal[:, None], dim=2)
            best = (fit + PREFERENCE * fit.std(1, keepdim=True) * (shortlist < len(found))).argmax(1)
            words, total = tried[each, best], totals[each, best]
            on_word()
        written = total
        texts.append(words)
    return _spelt(spelt, torch.stack(texts, dim=1).flatten(0, 1))
