"""`synthesise`: other texts from the profiles that a release keeps. It reads no record, and spends nothing."""

import logging

from privateset.methods.method import UNFINISHED_SAMPLES, MethodOutput, Settings
from privateset.methods.resynthesis import StatisticsMisfitError, StoredRun, SynthesisRequest, reading_statistics
from privateset.methods.state import State
from privateset.methods.text.calling import as_refusals
from privateset.methods.text.descriptions import used_descriptions
from privateset.methods.text.keywords.drafting import DEFAULT_WRITER, Drafter
from privateset.methods.text.keywords.profiles import Profiles
from privateset.methods.text.keywords.texts import TOO_FEW_WARNING, WORDLESS_WARNING, write_texts
from privateset.methods.text.screen import BLOCKED
from privateset.methods.text.word_pools import only
from privateset.methods.text.writer import MAX_SAMPLES, models_in, screen_for
from privateset.models.hub import named_by_release
from privateset.models.text_head import listed_sources
from privateset.system.errors import InputError, check_text, check_whole
from privateset.system.labelling import Labelling
from privateset.system.method_options import KeywordOptions

_log = logging.getLogger("privateset")


def _stored_writer(stored: Settings) -> str:
    """A release cannot name a folder to be read or a server to be called, so only the default writer is taken over."""
    if stored["model"] != DEFAULT_WRITER:
        raise InputError(f"The release was written by {stored['model']}. Choose a writer with --model or --endpoint.")
    return named_by_release(DEFAULT_WRITER, None, "--model")


def _stored_encoder(stored: Settings) -> str:
    if stored["encoder_is_folder"]:
        raise InputError(
            f"The release was made with an encoder in a folder, {stored['encoder']}. Give it with --encoder."
        )
    return named_by_release(stored["encoder"], stored.get("encoder_revision"), "--encoder")


def _options(stored: Settings, request: SynthesisRequest) -> KeywordOptions:
    """The request's options, and the release's for the rest."""
    values = {name: stored[name] for name in ("about", "drafts", "temperature", "max_tokens")}
    if request.model is None and request.endpoint is None:
        values["model"] = _stored_writer(stored)
    if request.encoder is None:
        values["encoder"] = _stored_encoder(stored)
    if request.examples is None and stored["examples"]:
        values["examples"] = tuple(check_text("Each line of --examples", text) for text in stored["examples"])
    requested = request.pick(*set(KeywordOptions.names()) & set(request.names()))
    values |= {name: value for name, value in requested.items() if value is not None}
    values["encoder"] = listed_sources(values["encoder"])[0]  # The drafts are compared in the first alone.
    values["describe"] = used_descriptions(stored.get("describe"), Labelling(stored["labels"]))
    return KeywordOptions.of(values)


def _sample_count(request: SynthesisRequest, classes: int) -> int:
    samples = request.samples or classes * check_whole("--spc", request.spc, 1, MAX_SAMPLES // classes)
    return check_whole("--samples", samples, classes, MAX_SAMPLES)


def rewrite(run: StoredRun, request: SynthesisRequest, advice: str) -> MethodOutput:
    """Beside the release's own, the run's settings must have its `labels`."""
    stored = run.settings
    options = _options(stored, request)
    with reading_statistics():
        profiles = Profiles(stored["terms"], **run.statistics)
        profiles.check(len(run.classes), profiles.features.shape[-1])
    samples = _sample_count(request, len(run.classes))

    # Terms that were screened for names when they were found keep their place, which `--allow` may have given them.
    screen = screen_for(options, run.classes, also_allowed=profiles.terms if run.screened_names else ())
    profiles = profiles.only(screen.passes)
    drafter = Drafter(options, Labelling(stored["labels"]), screen, request.device, request.seed)
    if not drafter.models.encoder.is_like(stored, "encoder_"):
        raise InputError(f"The release was made with another encoder. Give {stored['encoder']} with --encoder.")
    if profiles.features.shape[-1] != drafter.models.encoder.width:
        raise StatisticsMisfitError("its encoder")

    with as_refusals():
        written = write_texts(drafter, profiles, run.classes, samples, State(), request.progress)
    if dropped := screen.summary():
        _log.warning(dropped)

    flags = drafter.models.in_flags(options.public_values())
    settings = {name: value for name, value in flags.items() if name in stored}
    settings |= drafter.models.settings()
    settings |= {"samples": samples, "terms": list(profiles.terms), "describe": options.describe}
    if "word_pools" in stored:
        settings["word_pools"] = only(stored["word_pools"], lambda word: screen.fault(word) != BLOCKED)
    about_old_texts = (WORDLESS_WARNING, TOO_FEW_WARNING, UNFINISHED_SAMPLES)
    other_warnings = [text for text in run.warnings if not text.startswith(about_old_texts)]
    return MethodOutput(
        settings,
        y=written.labels,
        texts=written.texts,
        models=models_in({**stored, **settings}),
        advice=advice,
        statistics=profiles.arrays,
        warnings=other_warnings + written.warnings,
    )
