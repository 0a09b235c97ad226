"""`generate` on text: sampling a fine-tuned model, or evolving a public model's texts."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from privateset.datasets.reading import Data, read_text
from privateset.jobs.papers import contents
from privateset.jobs.progress import announce, bar, spent
from privateset.jobs.run import Job, Run
from privateset.methods.matching.recipes import STEPS
from privateset.methods.merf import apportion
from privateset.methods.text.evolution import VOTES, Author, Evolution, EvolutionOptions, SilentModelError, vote_query
from privateset.methods.text.finetune import MOST_EPOCHS, VISITS, FinetuneOptions, Finetuning, TunedModel, sample
from privateset.methods.text.prompts import class_prompts
from privateset.models.encoders.text import READ_TOKENS, TextEncoder
from privateset.models.endpoint import TIMEOUT, Endpoint, EndpointError
from privateset.models.language import LanguageModel
from privateset.privacy.door import stand_in
from privateset.privacy.records import Records, Texts
from privateset.privacy.size import Size
from privateset.releases.coreset import Coreset
from privateset.system.devices import seeded
from privateset.system.errors import InputError, StoppedError, check_choice, check_number, check_whole
from privateset.system.options import SELECTIONS, VARIATIONS

SAMPLES, MOST_SAMPLES = 200, 100_000
_ADVICE = "as on any text; weight the classes, whose shares follow the records'"
_WHOLE = {"batch_size": (1, 10**9), "max_tokens": (4, 4096), "rounds": (0, 49), "variations": (1, 100)}
_NUMBERS = {"epochs": (0, 1000), "prompt_variance": (0, 1), "guidance": (0, 10), "temperature": (0.01, 5)}
_CHOICES = {"variation": VARIATIONS, "selection": SELECTIONS}

_Settings = TypeVar("_Settings", FinetuneOptions, EvolutionOptions)
_log = logging.getLogger("privateset")


def _settings(kind: type[_Settings], given: Mapping[str, Any]) -> _Settings:
    chosen = {field.name: given[field.name] for field in fields(kind) if field.name in given}
    for name, value in chosen.items():
        flag = f"--{name.replace('_', '-')}"
        if name in _CHOICES:
            check_choice(flag, value, _CHOICES[name])
        else:
            chosen[name] = (
                check_whole(flag, value, *_WHOLE[name])
                if name in _WHOLE
                else check_number(flag, value, *_NUMBERS[name])
            )
    return kind(**chosen)


def _read(job: Job, data: Data, samples: int | None, template: str | None) -> tuple[Texts, int, list[str]]:
    """The texts, how many to write, and each class's prompt."""
    texts = read_text(data, job.options)
    least = len(texts.classes)
    samples = max(SAMPLES, least) if samples is None else check_whole("--samples", samples, least, MOST_SAMPLES)
    prompts = class_prompts(template, texts.labelling)
    if template is None:
        _log.warning(f"The first prompt is {prompts[0]!r} A --template that says what the texts are does far better.")
    return texts, samples, prompts


def _labels(samples: int, size: Size) -> Tensor:
    return apportion(samples, size.by_class or [1.0])


def _release(
    run: Run, texts: Texts, written: Sequence[str], labels: Tensor, flags: Mapping[str, Any], read: int
) -> Coreset:
    models = {name: flags[name] for name in ("model", "encoder") if name in flags}
    unused = ["method", *["variations"] * (flags.get("selection") == "resample")]
    settings = {name: value for name, value in flags.items() if name not in unused}
    about = contents(run.job, texts.labelling, models, read, _ADVICE)
    return run.release(torch.zeros(len(labels), 0, 0), labels, flags["method"], settings, about=about, texts=written)


def _rehearse_finetuning(job: Job, tuned: TunedModel, classes: tuple[str, ...], samples: int) -> None:
    """Train on an invented document of the greatest length, and begin a full batch of texts."""
    tuning, times = tuned.tuning, []
    door = stand_in(
        torch.arange(100, 100 + tuning.max_tokens).int() % len(tuned.model.tokenizer),
        classes,
        1,
        job.device,
        {STEPS: 2},
    )
    for _ in range(2):
        began = time.perf_counter()
        door.release(tuned.query(1), STEPS)[0].sum().item()  # Waits for a GPU to finish.
        times.append(time.perf_counter() - began)
    with seeded(job.device, "rehearsal"):
        tuned.model.write([replace(tuned.prompts[0], tokens=2)] * min(samples, tuned.model.batch), 1.0)
    # The number of records is private, and the default's work has a bound that does not need it.
    visits = tuning.visits(job.records or (VISITS if tuning.epochs is None else 1000))
    assumed = f"with {VISITS // MOST_EPOCHS} records or more" if tuning.epochs is None else "with each 1,000 records"
    # A written token takes about half of a trained one, in a large batch.
    seconds = min(times) * (visits + samples / (2 + 2 * bool(tuning.prompt_variance)))
    announce(seconds, f"{samples:,} texts on {job.device}" + f", {assumed}" * (not job.records))


def finetune(job: Job, data: Data, samples: int | None, given: Mapping[str, Any]) -> Coreset:
    """`given` are the method's own keywords that the user set."""
    tuning = _settings(FinetuneOptions, given)
    texts, samples, prompts = _read(job, data, samples, given.get("template"))
    model = LanguageModel(given.get("model"), job.device)
    with seeded(job.device, job.seed, "adapters"), torch.enable_grad():
        tuned = TunedModel(model, texts.labelling, prompts, tuning)
    held = texts.converted(lambda rows: model.tokens(rows, tuning.max_tokens))
    flags = {"method": "finetune", "samples": samples, "model": model.name, "template": given.get("template")}
    flags |= asdict(tuning)
    values = sum(weight.numel() for weight in tuned.weights.parameters()) + samples * tuning.max_tokens * 2

    with job.begin(held, flags, values, lambda: _rehearse_finetuning(job, tuned, held.classes, samples)) as run:
        if coreset := run.written():
            return coreset
        size = run.measure(by_class=len(held.classes) > 1)
        run.plan(STEPS, lambda eps, delta: tuning.events(size.units, eps, delta), size)
        run.drive(Finetuning(run.data, tuned, job.seed, run.state), run.data, {STEPS: "Fine-tuning"})
        labels = _labels(samples, size)
        with bar("Writing", samples, job.progress) as progress:
            written = sample(tuned, labels.tolist(), job.seed, progress.update)
        return _release(run, texts, written, labels, flags, tuning.max_tokens)


def _author(
    job: Job, prompts: Sequence[str], breeding: EvolutionOptions, given: Mapping[str, Any]
) -> tuple[Author, str]:
    """The author, and its model's name."""
    model = given.get("model")
    if "endpoint" in given:
        timeout = check_number("--timeout", given.get("timeout", TIMEOUT), 0.01, 86_400)
        server = Endpoint(given["endpoint"], model and os.fspath(model), timeout)
        return Author(server, prompts, breeding), server.name
    if "timeout" in given:
        raise InputError("--timeout is for a server. Add --endpoint URL, or leave it out.")
    local = LanguageModel(model, job.device, chat=True)
    longest = max(len(local.tokenizer(prompt)["input_ids"]) for prompt in prompts)
    local.check_room(longest + 3 * breeding.max_tokens + 64, "Lower --max-tokens, or shorten --template.")
    return Author(local, prompts, breeding), local.name


def _rehearse_evolution(job: Job, author: Author, held: Records, samples: int, remote: bool) -> None:
    """Write a text of each class, to find a prompt or a model that fails and to time one that works. Then vote."""
    calls, classes = author.breeding.calls(samples), len(held.classes)
    count = classes if remote else max(classes, min(16, calls))
    if remote:
        _log.warning(
            f"This run makes {calls:,} calls to the server, after {count} to try it, and more if replies are empty."
        )
    began = time.perf_counter()
    try:
        with seeded(job.device, job.seed, "trial"):
            order = torch.arange(count).remainder(classes)
            # A server that fails is sent one call, and not a batch of them.
            for labels in (order[: int(remote)], *order[int(remote) :].split(author.writer.batch)):
                author.write([(label, "") for label in labels.tolist()])
    except EndpointError as error:
        raise InputError(str(error)) from None
    except SilentModelError as error:
        raise InputError(f"In a trial, {error}. Change --template or --model, or raise --max-tokens.") from None
    # Calls run side by side, and a full batch takes under half as long a text as this one.
    seconds = (time.perf_counter() - began) / count * calls / 2
    candidates = torch.ones(samples * (1 + author.breeding.variations), held.x.shape[1], device=job.device)
    query = vote_query(candidates, torch.arange(len(candidates), device=job.device) % classes)
    stand_in(candidates[0], held.classes, 2, job.device, {VOTES: 1}).release(query, VOTES)
    announce(seconds, f"the model to write {calls:,} texts")


def evolve(job: Job, data: Data, samples: int | None, given: Mapping[str, Any]) -> Coreset:
    """`given` are the method's own keywords that the user set."""
    breeding = _settings(EvolutionOptions, given)
    if breeding.selection == "resample" and "variations" in given:
        raise InputError("--selection resample makes one variation of each text. Leave out --variations.")
    texts, samples, prompts = _read(job, data, samples, given.get("template"))
    encoder, calls = TextEncoder(given.get("encoder"), job.device, "--encoder"), breeding.calls(samples)
    encoder.check_room(READ_TOKENS + encoder.specials, "Choose another --encoder.")
    try:
        author, name = _author(job, prompts, breeding, given)
    except EndpointError as error:
        raise InputError(str(error)) from None
    _log.info(f"Reading the texts with {encoder.name}.")
    held = texts.converted(encoder.features if breeding.rounds else lambda rows: torch.zeros(len(rows), 1))
    flags = {"method": "evolve", "samples": samples, "model": name, "encoder": encoder.name}
    flags |= {"endpoint": "endpoint" in given, "template": given.get("template"), **asdict(breeding)}

    values, remote = samples * (2 + breeding.variations) * breeding.max_tokens, "endpoint" in given
    # A resumed run must ask for the same model, by its whole name.
    kept = flags | {"model": os.fspath(given["model"])} if remote and "model" in given else flags

    with job.begin(held, kept, values, lambda: _rehearse_evolution(job, author, held, samples, remote)) as run:
        if coreset := run.written():
            return coreset
        size = run.measure(by_class=len(held.classes) > 1)
        run.plan(VOTES, breeding.events, size)
        labels = _labels(samples, size)

        def on_texts(count: int) -> None:
            run.save(evolution)
            if breeding.rounds:  # The figure covers the round that these texts are for.
                votes = min(run.data.used(VOTES) + 1, breeding.rounds)
                progress.set_postfix_str(spent(run.data, VOTES, votes), refresh=False)
            progress.update(count)

        evolution = Evolution(run.data, author, encoder, labels, job.seed, run.state, on_texts)
        with bar("Writing", calls, job.progress, evolution.written()) as progress:
            try:
                run.drive(evolution, run.data, {})
            except (EndpointError, SilentModelError) as error:
                cause = error if isinstance(error, EndpointError) else f"The run stopped, because {error}."
                later = "Then run the same command with --resume." if job.folder else "What it spent stays spent."
                raise StoppedError(f"{cause} {later}") from None
        return _release(run, texts, [text for _, text in evolution.kept], labels, flags, READ_TOKENS)
