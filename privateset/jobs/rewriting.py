"""Other texts from the noised profiles that a keywords release keeps. It reads no record, and spends nothing."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from privateset.jobs.lines import with_lines
from privateset.methods.text.calling import as_refusals, called_models, calling_flags
from privateset.methods.text.drafting import WRITER, Draft, Drafter, quotas
from privateset.methods.text.keywords import OF_THIS_METHOD, Keywords, shortfalls
from privateset.methods.text.profiles import Profiles
from privateset.methods.text.screen import Screen, screen_for
from privateset.methods.text.writer import MAX_SAMPLES, writing_models
from privateset.models.hub import named_by_release
from privateset.releases.coreset import Coreset
from privateset.releases.history import remade, version_that_read
from privateset.releases.release import GET_ANOTHER, STATISTICS
from privateset.system.bar import bar
from privateset.system.errors import InputError, check_whole, reason
from privateset.system.labelling import as_words
from privateset.system.method_options import KeywordOptions
from privateset.system.version import is_before


def _options(old: Mapping[str, Any], given: Mapping[str, Any]) -> KeywordOptions:
    """A release cannot name a folder to be read or a server to be called, so its own writer is not taken over."""
    given = {name: value for name, value in given.items() if value is not None}
    if not given.keys() & {"model", "endpoint"}:
        if old["model"] != WRITER:
            raise InputError(f"The release was written by {old['model']}. Choose a writer with --model or --endpoint.")
        given["model"] = named_by_release(WRITER, None, "--model")
    if "encoder" not in given:
        if old["encoder_is_folder"]:
            raise InputError(
                f"The release was made with an encoder in a folder, {old['encoder']}. Give it with --encoder."
            )
        given["encoder"] = named_by_release(old["encoder"], old.get("encoder_revision"), "--encoder")
    kept = {name: old[name] for name in ("about", "drafts", "temperature", "max_tokens")}
    examples = {"examples": list(map(str, old["examples"]))} if old["examples"] else {}
    return with_lines(KeywordOptions.of(kept | examples | given))


def _screen(source: Coreset, options: KeywordOptions, terms: Sequence[str]) -> Screen:
    """Terms that were screened for names when they were found keep their place, as `--allow` may have given it."""
    is_screened = not is_before(version_that_read(source.recipe), "0.3.0")
    return screen_for(options, source.classes, terms if is_screened else ())


def rewrite(
    source: Coreset, spc: int, given: Mapping[str, Any], device: torch.device, seed: int, progress: bool
) -> Coreset:
    old, classes = source.recipe["settings"], source.classes
    try:
        options, profiles = _options(old, given), Profiles(list(map(str, old["terms"])), **source.statistics)
        profiles.check(len(classes), profiles.features.shape[-1])
    except InputError:
        raise
    except (KeyError, ValueError, TypeError, LookupError) as error:
        raise InputError(
            f"The release's {STATISTICS} does not fit its recipe: {reason(error)}. {GET_ANOTHER}"
        ) from None
    samples = options.samples or check_whole("--spc", spc, 1, MAX_SAMPLES // len(classes)) * len(classes)
    wanted = quotas(check_whole("--samples", samples, len(classes), MAX_SAMPLES), len(classes))
    screen = _screen(source, options, profiles.terms)
    drafter, drafts = Drafter(options, list(map(as_words, classes)), screen, device, seed), list[Draft]()
    if not drafter.encoder.is_like(old, "encoder_"):
        raise InputError(f"The release was made with another encoder. Give {old['encoder']} with --encoder.")
    profiles = profiles.only(list(map(screen.passes, profiles.terms)))
    if profiles.features.shape[-1] != drafter.encoder.width:
        raise InputError(f"The release's {STATISTICS} does not fit its encoder. {GET_ANOTHER}")
    with bar("Writing", samples * options.drafts, progress) as shown, as_refusals():
        for count in drafter.draft(profiles, wanted, drafts):
            shown.total = max(samples * options.drafts, len(drafts))
            shown.update(count)
    kept = drafter.choose(profiles, wanted, drafts)

    new = calling_flags(vars(options), drafter.writer, drafter.encoder)
    settings = old | {name: value for name, value in new.items() if name in old}
    settings |= called_models(drafter.writer, drafter.encoder)
    settings |= {"samples": samples, "terms": list(profiles.terms), "seed": seed}
    if dropped := screen.summary():
        logging.getLogger("privateset").warning(dropped)
    warnings = [text for text in source.warnings if not text.startswith(OF_THIS_METHOD)]
    warnings += shortfalls(profiles, classes, wanted, kept)
    recipe = remade(source.recipe) | {
        "settings": settings,
        "warnings": warnings,
        "training": {"advice": Keywords.advice},
    }
    statement = replace(source.statement, public={**source.statement.public, "models": writing_models(settings)})
    y, texts = torch.tensor([draft.label for draft in kept]), [draft.text for draft in kept]
    coreset = Coreset(torch.zeros(len(y), 0, 0), y, classes, statement, recipe, texts)
    coreset.statistics = profiles.arrays
    return coreset
