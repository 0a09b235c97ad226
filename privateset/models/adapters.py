"""What is trained in a frozen model: LoRA on its attention, and a vector for each label."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privateset.models.language import LANGUAGE_MODEL, LanguageModel
from privateset.models.pretrained import Pretrained, library
from privateset.system.errors import InputError, reason
from privateset.system.labelling import Labelling

RANK = 4
_PROJECTION = re.compile(r"\.(\d+)\..*\b([qv](_lin|_proj)?|query|value(_proj)?|Wqkv|qkv(_proj)?|query_key_value)$")
_SENTENCE = "This plain sentence shows how large the activations of a model are."


def _projections(network: Any, layers: Sequence[int]) -> list[str]:
    """The query and value layers, for a model that peft has no list for.

    DeBERTa's `query_proj` is left out: with `share_att_key` it also reads the positions, which are no record's.
    """
    names = (name for name, module in network.named_modules() if isinstance(module, nn.Linear))
    return [name for name in names if (found := _PROJECTION.search(name)) and int(found[1]) in layers]


def add_lora(model: Pretrained, suggestion: str = LANGUAGE_MODEL) -> nn.ParameterList:
    """Adapt `model` in place, and return the weights to train.

    They are the second matrix of each pair. The first stays random, so that noise is never multiplied by noise.
    Only the upper half of the layers is adapted, so that the backward pass can stop there.
    """
    peft, depth = library("peft"), model.network.config.num_hidden_layers
    upper, config = list(range(depth // 2, depth)), model.network.config
    known = config.model_type in peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    usual = known and not getattr(config, "share_att_key", False)
    chosen = {"layers_to_transform": upper} if usual else {"target_modules": _projections(model.network, upper)}
    try:
        with warnings.catch_warnings(action="ignore"):  # About GPT-2's transposed layers, which peft handles.
            peft.get_peft_model(model.network, peft.LoraConfig(r=RANK, lora_alpha=RANK, **chosen))
    except ValueError as error:
        raise InputError(f"peft cannot adapt --model {model.name}: {reason(error)}. Try {suggestion}.") from None
    named = model.network.eval().requires_grad_(False).named_parameters()
    return nn.ParameterList(weight.requires_grad_() for name, weight in named if "lora_B" in name)


@dataclass(frozen=True)
class LoraCall:
    """One use of the layer of LoRA's weight number `index`."""

    index: int
    given: Tensor
    output: Tensor


@contextmanager
def watching_lora(model: Pretrained, weights: nn.ParameterList) -> Iterator[list[LoraCall]]:
    """The list gains each call that is made in the block."""
    layers = {id(layer.weight): layer for layer in model.network.modules() if isinstance(layer, nn.Linear)}
    calls: list[LoraCall] = []

    def note(index: int, _: nn.Module, given: tuple[Tensor], output: Tensor) -> None:
        calls.append(LoraCall(index, given[0].detach(), output))

    with ExitStack() as hooks:
        for index, weight in enumerate(weights):
            hooks.enter_context(layers[id(weight)].register_forward_hook(partial(note, index)))
        yield calls


class LabelVectors(nn.Module):
    """A vector for each value of each label column, added to every token half way up the model.

    Weights that all classes share learn a label only through its few tokens in the prompt, which noise drowns.
    `vectors` are in units of the activations' root mean square.
    """

    def __init__(self, model: LanguageModel, labelling: Labelling) -> None:
        super().__init__()
        depth = model.network.config.num_hidden_layers
        stacks = (m for m in model.network.modules() if isinstance(m, nn.ModuleList) and len(m) == depth)
        if (layers := next(stacks, None)) is None:
            raise InputError(f"The layers of --model {model.name} cannot be found. Try {LANGUAGE_MODEL}.")
        self._attach = layers[(depth - 1) // 2].register_forward_hook
        ids = model.tokens([_SENTENCE], 8).long().to(model.device)
        with torch.no_grad():
            hidden = model.network(ids, output_hidden_states=True).hidden_states[(depth + 1) // 2]
        self._scale = float(hidden[0, 1:].float().square().mean().sqrt())  # The first token's are far larger.
        codes = [torch.tensor(labelling.codes(column)) for column in labelling.columns] or [torch.zeros(1).long()]
        self._values = torch.cat([F.one_hot(column) for column in codes], dim=1).float().to(model.device)
        self.vectors = nn.Parameter(torch.zeros(self._values.shape[1], hidden.shape[2], device=model.device))

    def of(self, classes: list[int] | slice) -> Tensor:
        return self._scale * self._values[classes] @ self.vectors

    def gradients(self, classes: list[int], slopes: Tensor) -> Tensor:
        """Each row's gradient for `vectors`, from its gradient at `of(classes)`."""
        return self._scale * self._values[classes][:, :, None] * slopes[:, None]

    def by_class(self, guidance: float = 1.0) -> Tensor:
        """(classes, width), with the differences between classes multiplied by `guidance`."""
        vectors = self.of(slice(None))
        return vectors.mean(0).lerp(vectors, guidance)

    @contextmanager
    def steering(self, rows: list[Tensor]) -> Iterator[None]:
        """In the block, each row of a batch gets its row of `rows[0]`, which the caller may replace between passes."""

        def add(_: nn.Module, given: Any, output: Any) -> Any:
            hidden = output if isinstance(output, Tensor) else output[0]
            hidden = hidden + rows[0][:, None].to(hidden.dtype)
            return hidden if isinstance(output, Tensor) else (hidden, *output[1:])

        with self._attach(add):
            yield
