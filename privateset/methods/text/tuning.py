"""A language model with adapters: each document's gradient under the Prompt Variance Loss, and sampling from it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privateset.models.adapters import LabelVectors, LoraCall, add_lora, watching_lora
from privateset.models.language import LanguageModel
from privateset.models.pretrained import PAD
from privateset.models.writing import Prompt
from privateset.privacy.query import Batch, Part, Query, Vectors
from privateset.system.devices import scaled_to_memory
from privateset.system.labelling import Labelling
from privateset.system.method_options import FinetuneOptions

MARGIN = 1.0  # A wrong prompt is pushed no further than this many nats per token behind the right one.
# Within this of the margin, a batch's round-off could decide the side, so the document is taken again alone.
NEAR_TIE = 1e-2
LABEL_SHARE = 0.6  # The label vectors' share of each event. LoRA has the rest.
MAX_TOKENS_PER_PASS = 400
GPU_TOKENS_PER_PASS = 4000
MAX_GRADIENT_VALUES = 2**24  # How many numbers of the documents' gradients are held at once.
GPU_GRADIENT_VALUES = 2**27


class Document(NamedTuple):
    """A record's tokens, and the labels of its right prompt and perhaps of a wrong one."""

    tokens: list[int]
    labels: list[int]


class TunedModel:
    """`model`, which is adapted in place, with the prompt of each class.

    Attributes:
        labels: The vectors that steer the model towards each label.
        lora: The low-rank weights that all the classes share.
        weights: Those two together, which are all that is trained.
    """

    def __init__(
        self, model: LanguageModel, labelling: Labelling, prompts: Sequence[str], options: FinetuneOptions
    ) -> None:
        self.model = model
        self.options = options
        self._prompts = [Prompt(prompt, options.max_tokens) for prompt in prompts]
        self._prompt_ids = [model.prompt_ids(prompt) for prompt in self._prompts]
        longest_prompt = max(map(len, self._prompt_ids))
        model.check_room(longest_prompt + options.max_tokens, "Lower --max-tokens, or shorten --template.")
        self.labels = LabelVectors(model, labelling)
        self.lora = add_lora(model)
        self.weights = nn.ModuleList([self.labels, self.lora])

    def _lora_gradients(self, calls: Sequence[LoraCall], grad_outputs: Sequence[Tensor], documents: int) -> Tensor:
        """Each document's gradient (documents, LoRA's weights), from its layers' inputs and output gradients."""
        gradients = [weight.new_zeros(documents, *weight.shape) for weight in self.lora]
        for call, grad_output in zip(calls, grad_outputs, strict=True):
            inputs = call.given.reshape(documents, -1, call.given.shape[-1])
            gradients[call.index] += grad_output.reshape(documents, -1, grad_output.shape[-1]).mT @ inputs
        return torch.cat([gradient.flatten(1) for gradient in gradients], dim=1).float()

    @torch.enable_grad()
    def _gradients(self, documents: Sequence[Document]) -> tuple[Tensor, Tensor]:
        """Each document's gradient of NLL(right prompt) − λ NLL(wrong prompt), for the label vectors and for LoRA."""
        count = len(documents)
        labels = [label for document in documents for label in document.labels]
        rows = [(self._prompt_ids[label], document.tokens) for document in documents for label in document.labels]
        steering = self.labels.of(labels)
        with self.labels.steering([steering]), watching_lora(self.model, self.lora) as calls:
            losses = self.model.losses(rows).view(count, -1)

        right_losses = losses[:, :1]
        wrong_losses = losses[:, 1:]
        past_margin = (wrong_losses - right_losses).detach() - MARGIN
        loss = right_losses.sum() - self.options.prompt_variance * wrong_losses.where(past_margin <= 0, 0).sum()
        grad_steering, *grad_outputs = torch.autograd.grad(loss, [steering, *(call.output for call in calls)])
        for_labels = self.labels.gradients(labels, grad_steering).unflatten(0, (count, -1)).sum(1).flatten(1)
        for_lora = self._lora_gradients(calls, grad_outputs, count)

        if count > 1:
            for row in (past_margin.abs() < NEAR_TIE).nonzero()[:, 0].tolist():
                for_labels_alone, for_lora_alone = self._gradients([documents[row]])
                for_labels[row] = for_labels_alone[0]
                for_lora[row] = for_lora_alone[0]
        return for_labels, for_lora

    def _passes(self, documents: Sequence[Document]) -> Iterator[list[int]]:
        """The indices of the documents in each pass.

        Documents share a pass only if each fills the same rows and columns as it would alone.
        """
        by_shape: dict[tuple[int, int], list[int]] = defaultdict(list)
        for index, (tokens, labels) in enumerate(documents):
            width = len(tokens) + max(len(self._prompt_ids[label]) for label in labels)
            by_shape[len(labels), width].append(index)
        device = self.model.device
        tokens_per_pass = MAX_TOKENS_PER_PASS if device.type == "cpu" else scaled_to_memory(GPU_TOKENS_PER_PASS, device)
        for (rows, width), indices in by_shape.items():
            size = max(1, tokens_per_pass // (rows * width)) if self.model.keeps_rows_apart else 1
            for start in range(0, len(indices), size):
                yield indices[start : start + size]

    def _document(self, padded_tokens: list[int], label: int, shift: int) -> Document:
        tokens = [token for token in padded_tokens if token != PAD]
        if len(tokens) < len(padded_tokens):  # A text that fills its row may have been cut, and so gets no end.
            tokens.append(self.model.end)
        wrong_label = (label + shift) % len(self._prompts)
        if self.options.prompt_variance and wrong_label != label:
            return Document(tokens, [label, wrong_label])
        return Document(tokens, [label])

    def query(self, shift: int) -> Query:
        """Each document's gradient, as two vectors of unit length: one for the label vectors, and one for LoRA.

        A document's wrong prompt is that of the class `shift` after its own.
        """
        label_size = self.labels.vectors.numel()
        lora_size = sum(weight.numel() for weight in self.lora)

        def vectors(batch: Batch) -> list[Vectors]:
            records = zip(batch.x.tolist(), batch.y.tolist(), strict=True)
            documents = [self._document(tokens, label, shift) for tokens, label in records]
            for_labels = torch.empty(len(documents), label_size, device=self.model.device)
            for_lora = torch.empty(len(documents), lora_size, device=self.model.device)
            for indices in self._passes(documents):
                for_labels[indices], for_lora[indices] = self._gradients([documents[index] for index in indices])
            return [Vectors(None, F.normalize(for_labels)), Vectors(None, F.normalize(for_lora))]

        parts = (Part((1, label_size), 1.0, LABEL_SHARE), Part((1, lora_size), 1.0, 1 - LABEL_SHARE))
        values = MAX_GRADIENT_VALUES
        if self.model.device.type != "cpu":
            values = scaled_to_memory(GPU_GRADIENT_VALUES, self.model.device)
        return Query(parts, vectors, micro_batch_size=max(1, values // (label_size + lora_size)))

    @torch.no_grad()
    def write(self, labels: Sequence[int]) -> list[str]:
        """A text for each label."""
        vectors = self.labels.by_class(self.options.guidance)[list(labels)]
        steering = [vectors]

        def steer_only(rows: list[int]) -> None:
            """The model calls this with the rows that its next pass has, since finished texts leave the batch."""
            steering[0] = vectors[rows]

        with self.labels.steering(steering):
            return self.model.write([self._prompts[label] for label in labels], self.options.temperature, steer_only)
