"""The model card that travels with a published model. Its text and code are in the templates of `rendering`."""

import textwrap

from torch import nn

from privateset.models.architecture import Architecture
from privateset.models.encoders.pooling import POOLINGS
from privateset.models.encoders.scattering import MAX_WORKING_SIDE
from privateset.models.predictors import LENGTH, LORA, SCATTERING
from privateset.models.training import GREY
from privateset.releases.release import GET_ANOTHER
from privateset.releases.schema import Recipe
from privateset.rendering import readme
from privateset.rendering.readme import ModelKind
from privateset.system.devices import choose_device, seeded
from privateset.system.errors import InputError


def kind_of_model(recipe: Recipe) -> ModelKind:
    """Which kind of classifier a model's recipe describes. The card and the loader both follow this."""
    settings = recipe.settings
    if recipe.is_text:
        return ModelKind.ADAPTED_TEXT_ENCODER if settings.arch == LORA else ModelKind.TEXT_PROBE
    if settings.encoders:
        return ModelKind.IMAGE_PROBE
    if settings.arch_is_yours:
        return ModelKind.CUSTOM_NETWORK
    if settings.arch == SCATTERING:
        return ModelKind.SCATTERING
    return ModelKind.BUILT_IN_NETWORK


def card_opening(recipe: Recipe, guarantee: str) -> str:
    """What the model is, how it was trained, and its guarantee."""
    settings = recipe.settings
    return readme.model_opening(
        kind=kind_of_model(recipe),
        arch=str(settings.arch),
        classes=len(recipe.classes),
        epochs=settings.epochs_run,
        batching=settings.batching,
        schedule=settings.schedule,
        notices=readme.Notices(recipe.provenance.items(), recipe.warnings, guarantee),
    )


def card_instructions(recipe: Recipe) -> str:
    """Code that loads the model without this package, and the model's limits."""
    kind = kind_of_model(recipe)
    code = readme.ModelCode(
        layers=_built_in_network_code(recipe) if kind is ModelKind.BUILT_IN_NETWORK else "",
        pooling=POOLINGS[recipe.settings.pooling].source,
        feature_length=LENGTH,
        grey=GREY,
        max_scattering_side=MAX_WORKING_SIDE,
    )
    return readme.model_instructions(kind, recipe.shape, recipe.multi_label, code)


def _built_in_network_code(recipe: Recipe) -> str:
    name = str(recipe.settings.arch)
    channels, height, width = recipe.shape
    # Building a network draws its weights, which must not advance the caller's generator.
    with seeded(choose_device("cpu"), "card"):
        try:
            network = Architecture(name).build((channels, height, width), len(recipe.classes))
        except KeyError:
            raise InputError(f"The release names the network {name[:200]!r}, which is unknown. {GET_ANOTHER}") from None
    return _layer_code(network)


def _layer_code(layer: nn.Module) -> str:
    """A Python expression that builds a layer of a built-in network. The card defines `Residual`."""
    children = list(layer.children())
    if not children:
        # A bias is the default, and not every version of GroupNorm takes that keyword.
        return f"nn.{layer!r}".replace(", bias=True", "")
    container = "nn.Sequential" if isinstance(layer, nn.Sequential) else "Residual"
    arguments = "".join(f"{_layer_code(child)},\n" for child in children)
    return f"{container}(\n{textwrap.indent(arguments, '    ')})"
