"""Sampling a synthetic set of any size from a generator that was fitted under the guarantee."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any, Unpack

from privateset.datasets.reading import Data, read, read_text
from privateset.jobs.keywords import GenerateKeywords
from privateset.jobs.lines import refuse_private_examples, with_lines
from privateset.jobs.run import Run, spend
from privateset.releases.coreset import Coreset
from privateset.system.errors import InputError, check_choice
from privateset.system.labelling import Modality
from privateset.system.method_options import GENERATORS
from privateset.system.options import flag_of, refuse_unknown
from privateset.system.run_options import RunOptions


def generate(data: Data, eps: float, *, method: str, **options: Unpack[GenerateKeywords]) -> Coreset:
    """Draw `samples` synthetic records, (eps, delta)-differentially private.

    `method` is "merf" for images (5,000 by default), and "keywords", "finetune" or "evolve" for text (200). The
    keywords are the flags of `privateset generate`.

    Raises:
        InputError: Bad input or a refusal. Nothing was spent or overwritten.
        StoppedError: The run failed after spending began. `resume=True` goes on from there.
    """
    check_choice("--method", method, GENERATORS)
    refuse_unknown("generate", options, RunOptions, *(kind for _, kind in GENERATORS.values()))
    known = *RunOptions.names(), *GENERATORS[method][1].names()
    if foreign := [name for name, value in options.items() if value is not None and name not in known]:
        raise InputError(f"{flag_of(foreign[0])} does not apply to --method {method}. Leave it out.")
    return generate_in(Run("generate", eps, RunOptions.of(options)), data, method, options)


def generate_in(run: Run, data: Data, method: str, given: Mapping[str, Any]) -> Coreset:
    home, kind = GENERATORS[method]
    generator, options = resolve_name(home), with_lines(kind.of(given))
    held = run.read(data, read_text if generator.modality == Modality.TEXT else read)
    refuse_private_examples(options, held)
    return spend(run, held, generator(run.setup(held), options))
