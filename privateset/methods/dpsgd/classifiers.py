"""Which classifier `publish` trains, from the kind of data and the flags."""

from privateset.methods.dpsgd.queries import check_adapters
from privateset.methods.method import Setup
from privateset.models import predictors
from privateset.models.architecture import one_architecture
from privateset.models.encoders.images import load_encoders
from privateset.models.encoders.text import READ_TOKENS, TextEncoder
from privateset.models.predictors import LORA, PROBE, SCATTERING, Predictor
from privateset.privacy.isolation import check_network
from privateset.system.errors import InputError, refuse_text_flags
from privateset.system.labelling import Modality
from privateset.system.method_options import PublishOptions, refuse_encoders


def _arch_name(options: PublishOptions) -> object:
    """The name as it is compared. In Python, `arch` may also be a path or a function."""
    if isinstance(options.arch, str):
        return options.arch.strip().lower()
    return options.arch


def _for_text(setup: Setup, options: PublishOptions) -> Predictor:
    name = _arch_name(options)
    if not setup.schema.labelling.columns:
        raise InputError("publish needs labels. Name their column with --label-column.")
    if name not in (None, PROBE, LORA):
        raise InputError(f"The data is text, so --arch must be {PROBE} or {LORA}, not {options.arch!r}.")
    refuse_encoders(options, "The data is text, and {} is for images. Name a text encoder with --model.")

    encoder = TextEncoder(options.model, setup.device, pooling=setup.pooling)
    max_tokens = options.max_tokens or READ_TOKENS
    classes = len(setup.schema.classes)
    if name != LORA:
        return predictors.EncoderHead(encoder, max_tokens, classes)
    adapted = predictors.AdaptedEncoder(encoder, max_tokens, classes)
    check_adapters(adapted)
    return adapted


def _for_images(setup: Setup, options: PublishOptions) -> Predictor:
    name = _arch_name(options)
    shape = setup.schema.shape
    classes = len(setup.schema.classes)
    refuse_text_flags(model=options.model, max_tokens=options.max_tokens)

    has_encoder_flags = options.encoder is not None or options.encoder_size is not None
    if name == PROBE or (name is None and has_encoder_flags):
        return predictors.ImageHead(load_encoders(options.encoder, options.encoder_size, setup.device), classes)
    refuse_encoders(options, "{} is for --arch probe. Use that, or leave it out.")
    if name in (None, SCATTERING):
        return predictors.ScatteringHead(shape, classes, setup.device)
    arch = one_architecture(options.arch)
    with arch.wrapping_errors():
        check_network(arch, shape, classes)
        return predictors.Network(arch, shape, classes, setup.device)


def untrained_classifier(setup: Setup, options: PublishOptions) -> Predictor:
    """The classifier at its initial weights. One that could mix records is refused."""
    if setup.schema.modality == Modality.TEXT:
        return _for_text(setup, options)
    return _for_images(setup, options)
