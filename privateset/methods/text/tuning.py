"""A language model with adapters: each document's gradient under the Prompt Variance Loss, and sampling from it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privateset.models.adapters import LabelVectors, add_lora, watching_lora
from privateset.models.language import LanguageModel
from privateset.models.pretrained import PAD
from privateset.models.writing import Prompt
from privateset.privacy.query import Batch, Part, Query, Vectors
from privateset.system.labelling import Labelling
from privateset.system.method_options import FinetuneOptions

# A wrong prompt is pushed no further than this many nats a token behind the right one.
MARGIN = 1.0
# Within this of the margin, a batch's round-off could decide the side, so the document is taken again alone.
NEAR_TIE = 1e-2
# The label vectors' share of each event. LoRA has the rest.
LABEL_SHARE = 0.6
# How many tokens go through the model at once, and how many numbers of the documents' gradients are held.
MAX_TOKENS, MAX_VALUES = 400, 2**24

# A document's tokens, and the classes of its right prompt and perhaps of a wrong one.
Document = tuple[list[int], list[int]]


class TunedModel:
    """`model`, adapted in place, with the prompt of each class."""

    def __init__(
        self, model: LanguageModel, labelling: Labelling, prompts: Sequence[str], options: FinetuneOptions
    ) -> None:
        self.model, self.options = model, options
        self.prompts = [Prompt(prompt, options.max_tokens) for prompt in prompts]
        self._ids = [model.prompt_ids(prompt) for prompt in self.prompts]
        model.check_room(max(map(len, self._ids)) + options.max_tokens, "Lower --max-tokens, or shorten --template.")
        self.labels, self.lora = LabelVectors(model, labelling), add_lora(model)
        self.weights = nn.ModuleList([self.labels, self.lora])

    @torch.enable_grad()
    def _gradients(self, documents: Sequence[Document]) -> tuple[Tensor, Tensor]:
        """Each one's gradient of NLL(right prompt) − λ NLL(wrong prompt), for the label vectors and for LoRA."""
        rows = [(text, label) for text, classes in documents for label in classes]
        count, labels = len(documents), [label for _, label in rows]
        steering = self.labels.of(labels)
        with self.labels.steering([steering]), watching_lora(self.model, self.lora) as calls:
            losses = self.model.losses([(self._ids[label], text) for text, label in rows]).view(count, -1)
        behind = (losses[:, 1:] - losses[:, :1]).detach() - MARGIN
        loss = losses[:, 0].sum() - self.options.prompt_variance * losses[:, 1:].where(behind <= 0, 0).sum()
        of_rows, *slopes = torch.autograd.grad(loss, [steering, *(call.output for call in calls)])
        own = self.labels.gradients(labels, of_rows).unflatten(0, (count, -1)).sum(1).flatten(1)
        parts = [weight.new_zeros(count, *weight.shape) for weight in self.lora]
        for call, slope in zip(calls, slopes, strict=True):
            slope, given = (value.reshape(count, -1, value.shape[-1]) for value in (slope, call.given))
            parts[call.index] += slope.mT @ given
        lora = torch.cat([part.flatten(1) for part in parts], dim=1).float()
        for row in (behind.abs() < NEAR_TIE).nonzero()[:, 0].tolist() if count > 1 else ():
            own[row], lora[row] = (found[0] for found in self._gradients([documents[row]]))
        return own, lora

    def _groups(self, documents: Sequence[Document]) -> Iterator[list[int]]:
        """Documents go together only if each fills the same rows and columns as it would alone."""
        by_shape = defaultdict[tuple[int, int], list[int]](list)
        for index, (text, classes) in enumerate(documents):
            by_shape[len(classes), len(text) + max(len(self._ids[label]) for label in classes)].append(index)
        for (rows, width), group in by_shape.items():
            size = max(1, MAX_TOKENS // (rows * width)) if self.model.keeps_rows_apart else 1
            yield from (group[start : start + size] for start in range(0, len(group), size))

    def query(self, shift: int) -> Query:
        """Each document's gradient, as two vectors of unit length: for the label vectors, and for LoRA.

        A document's wrong prompt is that of the class `shift` after its own.
        """
        sizes = self.labels.vectors.numel(), sum(weight.numel() for weight in self.lora)

        def document(tokens: list[int], label: int) -> Document:
            text = [*(token for token in tokens if token != PAD), self.model.end][: len(tokens)]
            wrong = (label + shift) % len(self._ids)
            return text, [label, wrong] if self.options.prompt_variance and wrong != label else [label]

        def vectors(batch: Batch) -> list[Vectors]:
            documents = list(map(document, batch.x.tolist(), batch.y.tolist()))
            own, lora = (torch.empty(len(documents), size, device=self.model.device) for size in sizes)
            for group in self._groups(documents):
                own[group], lora[group] = self._gradients([documents[index] for index in group])
            return [Vectors(None, F.normalize(rows)) for rows in (own, lora)]

        parts = Part((1, sizes[0]), 1.0, LABEL_SHARE), Part((1, sizes[1]), 1.0, 1 - LABEL_SHARE)
        return Query(parts, vectors, micro_batch_size=max(1, MAX_VALUES // sum(sizes)))

    @torch.no_grad()
    def write(self, labels: Sequence[int]) -> list[str]:
        vectors = self.labels.by_class(self.options.guidance)[list(labels)]
        rows = [vectors]

        def choose(prompts: list[int]) -> None:
            rows[0] = vectors[prompts]

        with self.labels.steering(rows):
            return self.model.write([self.prompts[label] for label in labels], self.options.temperature, choose)
