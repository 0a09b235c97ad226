"""Other texts from the noised profiles that a keywords release keeps. It reads no record, and spends nothing."""

from collections.abc import Mapping
from typing import Any

import torch

from privateset.jobs.lines import with_lines
from privateset.methods.text.calling import as_refusals, calling_flags
from privateset.methods.text.drafting import WRITER, Draft, Drafter, quotas
from privateset.methods.text.keywords import OF_THIS_METHOD, shortfalls
from privateset.methods.text.profiles import Profiles
from privateset.methods.text.writer import MOST_SAMPLES
from privateset.releases.coreset import Coreset
from privateset.releases.release import GET_ANOTHER, STATISTICS
from privateset.system.bar import bar
from privateset.system.errors import InputError, check_whole, reason
from privateset.system.labelling import as_words
from privateset.system.options import KeywordOptions
from privateset.system.version import VERSION


def _options(old: Mapping[str, Any], given: Mapping[str, Any]) -> KeywordOptions:
    """A release cannot name a folder to be read or a server to be called, so its own writer is not taken over."""
    given = {name: value for name, value in given.items() if value is not None}
    if old["model"] != WRITER and not given.keys() & {"model", "endpoint"}:
        raise InputError(f"The release was written by {old['model']}. Choose a writer with --model or --endpoint.")
    if old["encoder_is_folder"] and "encoder" not in given:
        raise InputError(f"The release was made with an encoder in a folder, {old['encoder']}. Give it with --encoder.")
    kept = {name: old[name] for name in ("about", "drafts", "temperature", "max_tokens", "encoder")}
    examples = {"examples": list(map(str, old["examples"]))} if old["examples"] else {}
    return with_lines(KeywordOptions.of(kept | examples | given))


def rewrite(
    source: Coreset, spc: int, given: Mapping[str, Any], device: torch.device, seed: int, progress: bool
) -> Coreset:
    old, classes = source.recipe["settings"], source.classes
    try:
        options, profiles = _options(old, given), Profiles(list(map(str, old["terms"])), **source._statistics)
        profiles.check(len(classes), profiles.features.shape[-1])
    except InputError:
        raise
    except (KeyError, ValueError, TypeError, LookupError) as error:
        raise InputError(
            f"The release's {STATISTICS} does not fit its recipe: {reason(error)}. {GET_ANOTHER}"
        ) from None
    samples = options.samples or check_whole("--spc", spc, 1, MOST_SAMPLES // len(classes)) * len(classes)
    wanted = quotas(check_whole("--samples", samples, len(classes), MOST_SAMPLES), len(classes))
    drafter, drafts = Drafter(options, list(map(as_words, classes)), device, seed), list[Draft]()
    if drafter.encoder.fingerprint != old["encoder_fingerprint"]:
        raise InputError(f"The release was made with another encoder. Give {old['encoder']} with --encoder.")
    profiles = profiles.only(list(map(drafter.screen.passes, profiles.terms)))
    with bar("Writing", samples * options.drafts, progress) as shown, as_refusals():
        for count in drafter.draft(profiles, wanted, drafts):
            shown.total = max(samples * options.drafts, len(drafts))
            shown.update(count)
    kept = drafter.choose(profiles, wanted, drafts)

    new = calling_flags(vars(options), drafter.writer, drafter.encoder) | {"model": drafter.writer.name, "seed": seed}
    new |= {"samples": samples, "terms": list(profiles.terms)}
    settings = old | {name: value for name, value in new.items() if name in old}
    warnings = [text for text in source._warnings if not text.startswith(OF_THIS_METHOD)]
    warnings += shortfalls(profiles, classes, wanted, kept)
    recipe = source.recipe | {"settings": settings, "version": VERSION, "warnings": warnings}
    y, texts = torch.tensor([draft.label for draft in kept]), [draft.text for draft in kept]
    coreset = Coreset(torch.zeros(len(y), 0, 0), y, classes, source._statement, recipe, texts)
    coreset._statistics = profiles.arrays
    return coreset
