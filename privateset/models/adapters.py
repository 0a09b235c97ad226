"""The small sets of weights that are trained in a frozen model: LoRA on its attention, and a vector for each label."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privateset.models.language import LANGUAGE_MODEL, LanguageModel
from privateset.models.pretrained import Pretrained, library
from privateset.system.errors import InputError, reason
from privateset.system.labelling import Labelling

LORA_RANK = 4
# The names that model families give to attention's query and value projections. The first group is the layer's number.
# DeBERTa's `query_proj` is left out: with `share_att_key` it also reads the positions, which belong to no record.
_QUERY_OR_VALUE = re.compile(r"\.(\d+)\..*\b([qv](_lin|_proj)?|query|value(_proj)?|Wqkv|qkv(_proj)?|query_key_value)$")
# A public text, on whose first tokens the size of a model's activations is measured.
_CALIBRATION_TEXT = "This plain sentence shows how large the activations of a model are."
_CALIBRATION_TOKENS = 8

# A transformer layer returns its hidden states, either alone or first in a tuple.
_LayerOutput = Tensor | tuple[Tensor, *tuple[object, ...]]


def add_lora(model: Pretrained, suggestion: str = LANGUAGE_MODEL) -> nn.ParameterList:
    """Add LoRA to `model` in place, and return the weights to train.

    They are the second matrix of each pair. The first stays random, so that noise is never multiplied by noise. Only
    the upper half of the layers is adapted, so that the backward pass can stop there. `suggestion` is the model that a
    refusal recommends.
    """
    peft = library("peft")
    model.is_as_loaded = False
    config = model.network.config
    upper_layers = list(range(config.num_hidden_layers // 2, config.num_hidden_layers))
    peft_knows_model = config.model_type in peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    try:
        # peft warns about GPT-2's transposed layers, which it handles.
        with warnings.catch_warnings(action="ignore"):
            if peft_knows_model and not getattr(config, "share_att_key", False):
                lora = peft.LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, layers_to_transform=upper_layers)
            else:
                projections = _query_and_value_projections(model.network, upper_layers)
                lora = peft.LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, target_modules=projections)
            peft.get_peft_model(model.network, lora)
    except ValueError as error:
        raise InputError(f"peft cannot adapt --model {model.name}: {reason(error)}. Try {suggestion}.") from None

    model.network.eval().requires_grad_(False)
    second_matrices = [weight for name, weight in model.network.named_parameters() if "lora_B" in name]
    return nn.ParameterList(second_matrices).requires_grad_()


def _query_and_value_projections(network: nn.Module, layers: Sequence[int]) -> list[str]:
    """Return the names of the projections to adapt in these layers, for a model that peft has no safe list for."""
    names = []
    for name, module in network.named_modules():
        match = _QUERY_OR_VALUE.search(name)
        if isinstance(module, nn.Linear) and match and int(match[1]) in layers:
            names.append(name)
    return names


@dataclass(frozen=True)
class LoraCall:
    """One use of a trained LoRA matrix in a forward pass. Each record's gradient can be worked out from these.

    Attributes:
        index: The matrix's position among the weights that `add_lora` returned.
        given: The layer's input, detached.
        output: The layer's output, which is still part of the graph.
    """

    index: int
    given: Tensor
    output: Tensor


@contextmanager
def watching_lora(model: Pretrained, weights: nn.ParameterList) -> Iterator[list[LoraCall]]:
    """Yield a list that gains a `LoraCall` whenever one of `weights` is used in the block."""
    layers_by_weight = {id(layer.weight): layer for layer in model.network.modules() if isinstance(layer, nn.Linear)}
    calls: list[LoraCall] = []

    def record_call(index: int, _layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        calls.append(LoraCall(index, inputs[0].detach(), output))

    with ExitStack() as hooks:
        for index, weight in enumerate(weights):
            layer = layers_by_weight[id(weight)]
            hooks.enter_context(layer.register_forward_hook(partial(record_call, index)))
        yield calls


class LabelVectors(nn.Module):
    """A trained vector for each value of each label column, which is added to every token half way up the model.

    Weights that all classes share would learn a label only through its few tokens in the prompt, which noise drowns.
    A class is steered by the sum of the vectors of its values.

    Attributes:
        vectors: The weights (values, width), in units of the root mean square of the model's activations.
    """

    def __init__(self, model: LanguageModel, labelling: Labelling) -> None:
        super().__init__()
        layers = _transformer_layers(model)
        middle = (len(layers) - 1) // 2
        # Only the method is kept. As an attribute, the layer would add its weights to this module's.
        self._register_hook = layers[middle].register_forward_hook

        activations = _sample_activations(model, middle)
        self._scale = float(activations.float().square().mean().sqrt())
        self._values_by_class = _values_by_class(labelling).to(model.device)
        values = self._values_by_class.shape[1]
        self.vectors = nn.Parameter(torch.zeros(values, activations.shape[1], device=model.device))

    def of(self, classes: list[int] | slice) -> Tensor:
        """Return what is added to the activations for each of these classes (N, width)."""
        return self._scale * self._values_by_class[classes] @ self.vectors

    def gradients(self, classes: list[int], grad_output: Tensor) -> Tensor:
        """Return each row's gradient for `vectors` (N, values, width), from the gradient at `of(classes)`."""
        return self._scale * self._values_by_class[classes][:, :, None] * grad_output[:, None]

    def by_class(self, guidance: float = 1.0) -> Tensor:
        """Return every class's vector (classes, width), with the differences between classes times `guidance`."""
        vectors = self.of(slice(None))
        return vectors.mean(0).lerp(vectors, guidance)

    @contextmanager
    def steering(self, rows: list[Tensor]) -> Iterator[None]:
        """In the block, add to each text of a batch its row of `rows[0]` (N, width).

        The tensor comes in a list so that the caller can replace it between passes, when the batch changes.
        """

        def steer(hidden: Tensor) -> Tensor:
            return hidden + rows[0][:, None].to(hidden.dtype)

        def steer_output(_layer: nn.Module, _inputs: object, output: _LayerOutput) -> _LayerOutput:
            if isinstance(output, Tensor):
                return steer(output)
            return (steer(output[0]), *output[1:])

        with self._register_hook(steer_output):
            yield


def _transformer_layers(model: LanguageModel) -> nn.ModuleList:
    """Find the model's stack of layers, which each family names differently, by its length."""
    for module in model.network.modules():
        if isinstance(module, nn.ModuleList) and len(module) == model.network.config.num_hidden_layers:
            return module
    raise InputError(f"The layers of --model {model.name} cannot be found. Try {LANGUAGE_MODEL}.")


@torch.no_grad()
def _sample_activations(model: LanguageModel, layer: int) -> Tensor:
    """Return a layer's output (tokens, width) on a public text, but for the first token's, which is far larger."""
    ids = model.tokens([_CALIBRATION_TEXT], _CALIBRATION_TOKENS).long().to(model.device)
    # The first of the hidden states is the embeddings.
    hidden = model.network(ids, output_hidden_states=True).hidden_states[layer + 1]
    return hidden[0, 1:]


def _values_by_class(labelling: Labelling) -> Tensor:
    """Return the multi-hot matrix (classes, values) of the value that each class has in each label column."""
    if not labelling.columns:
        return torch.ones(1, 1, dtype=torch.float32)
    one_hots = [F.one_hot(torch.tensor(labelling.codes(column))) for column in labelling.columns]
    return torch.cat(one_hots, dim=1).float()
