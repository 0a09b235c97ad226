"""One function a command, from parsed flags to a report. Each imports what it needs, so light ones start at once."""

import math
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict, fields
from textwrap import shorten
from typing import TYPE_CHECKING

import privateset
from privateset.choices import LEARNERS
from privateset.cli.console import Report, paragraphs, table
from privateset.cli.flags import keywords
from privateset.errors import InputError, check_whole
from privateset.files import resolve
from privateset.privacy.ledger import Budget, Event, check_delta, epsilon_to_json, total

if TYPE_CHECKING:
    from privateset import Coreset, Score


def check_arch(arch: str) -> None:
    """Refuse an unknown architecture now, for a script that would only meet it after spending."""
    from privateset.models.architecture import architectures

    architectures(arch)


def released(coreset: "Coreset", out: str) -> Report:
    data = {"out": out, "epsilon": epsilon_to_json(coreset.epsilon), "delta": coreset.delta, "samples": len(coreset)}
    text = f"{paragraphs(coreset.guarantee)}\n\nWrote {len(coreset)} samples to {out}. Its preview.png shows them."
    return Report(data | {"classes": coreset.classes, "guarantee": coreset.guarantee}, text)


def distill(args: Namespace) -> Report:
    return released(privateset.distill(**keywords(args)), args.out)


def generate(args: Namespace) -> Report:
    return released(privateset.generate(**keywords(args)), args.out)


def continual(args: Namespace) -> Report:
    course = privateset.continual(**keywords(args))
    release, curves = released(course.coreset, args.out), {"replay": course.accuracy, **course.baselines}
    rows = [["After the task", *(LEARNERS[name] for name in curves)]]
    rows += [
        [
            f"{index + 1}: {shorten(', '.join(task), 50, placeholder=' …')}",
            *(f"{c[index]:.1f}" for c in curves.values()),
        ]
        for index, task in enumerate(course.tasks)
    ]
    text = (
        f"{release.text}\n\nMean test accuracy over the tasks so far, in percent, {args.protocol} protocol:\n\n"
        f"{table(rows)}\n\nThese figures come from real data without noise. They are not private, nor is {course.plot}."
    )
    data = {"tasks": course.tasks, "accuracy": course.accuracy, "baselines": course.baselines}
    return Report(release.data | data | {"protocol": args.protocol, "plot": str(course.plot), "private": False}, text)


def combine(args: Namespace) -> Report:
    coreset = privateset.combine(args.releases, disjoint=args.disjoint)
    if resolve(args.out) in map(resolve, args.releases):
        raise InputError(f"--out {args.out} is one of the releases to combine. Choose another.")
    coreset.save(args.out, overwrite=args.overwrite)
    return released(coreset, args.out)


def scored(scores: Sequence["Score"]) -> Report:
    first = scores[0]
    columns = [
        (ours.arch + suffix, result)
        for ours in scores
        for suffix, result in (("", ours), (" on real data", ours.real))
        if result
    ]
    runs = len(first.accuracies)
    summary = [["", "Accuracy", "Balanced"]]
    summary += [
        [name, f"{s.accuracy:.1f}" + f" ± {s.std:.1f}" * (runs > 1), f"{s.balanced_accuracy:.1f}"]
        for name, s in columns
    ]
    summary.append(["majority class", f"{first.majority:.1f}", f"{100 / len(first.per_class):.1f}"])
    by_class = [["Class", *(name for name, _ in columns)]]
    by_class += [[label, *(f"{s.per_class[label]:.1f}" for _, s in columns)] for label in first.per_class]
    text = (
        f"Test accuracy in percent, {first.protocol} protocol, {runs} run{'s' * (runs > 1)}:\n\n{table(by_class)}\n\n"
        f"{table(summary)}\n\nThese figures come from real data without noise. They are not private."
    )
    data = {"results": [asdict(s) for s in scores], "protocol": first.protocol, "majority": first.majority}
    return Report(data | {"private": False}, text)


def evaluate(args: Namespace) -> Report:
    return scored(privateset.evaluate(args.release, **keywords(args, "release")))


def inspect(args: Namespace) -> Report:
    from privateset.datasets.options import ReadOptions
    from privateset.datasets.reading import read
    from privateset.devices import choose_device
    from privateset.inspection import foresee, summarise
    from privateset.methods.recipes import Request
    from privateset.methods.rehearsal import in_words
    from privateset.models.architecture import architectures

    allowed = None if args.eps is None else Budget(args.eps, args.delta)
    chosen = {**vars(args), "people": args.unit is not None}
    request = Request(**{field.name: chosen[field.name] for field in fields(Request)})
    archs, device = architectures(args.arch), choose_device(args.device)
    options = ReadOptions.checked(
        args.size, args.channels, args.range, args.classes, args.unit, args.label_column, args.skip_bad
    )
    records = read(args.data, options, most_places=None)
    data = summarise(records)
    parts = [
        f"{data['records']:,} records in {data['units']:,} units: images of {' × '.join(map(str, data['shape']))}, "
        f"with a mean pixel of {data['mean']:.3f}.",
        table([["Class", "Records"], *([name, f"{count:,}"] for name, count in data["classes"].items())]),
    ]
    if allowed:
        plan = data["plan"] = foresee(records, allowed, request, archs, device)
        summary = (
            f"Plan for ε = {allowed.epsilon:g}, δ = {allowed.delta:g}: {plan['samples']:,} samples from "
            f"{plan['steps']:,} steps on batches of {plan['expected_batch_size']:,.0f} units, with a noise multiplier "
            f"of {plan['noise_multiplier']:.3g}. Estimated time: {in_words(plan['seconds'])} on {device}. "
            "A run plans from a noisy size, so its figures will differ a little."
        )
        parts += [paragraphs(summary), *(paragraphs(f"Warning: {text}") for text in plan["warnings"])]
    parts.append("Nothing was spent. These figures are exact, and so not private: keep them with the data.")
    return Report(data | {"private": False}, "\n\n".join(parts))


def export(args: Namespace) -> Report:
    from privateset.export import export

    coreset = privateset.load(args.release)
    export(coreset, args.to, args.out)
    return Report({"out": args.out, "samples": len(coreset)}, f"Wrote {len(coreset)} samples to {args.out}.")


def verify(args: Namespace) -> Report:
    from privateset.release import Manifest

    manifest = Manifest.read(args.release)
    statement, faults = manifest.statement, manifest.faults()
    epsilon, delta = total(statement.stages) if statement.private else (math.inf, statement.delta)
    data = {"verified": not faults, "epsilon": epsilon_to_json(epsilon), "delta": delta, "unit": statement.unit}
    if faults:
        return Report(data | {"faults": faults}, "\n- ".join([f"{args.release} FAILED verification:", *faults]), True)
    checked = f"The hashes of {len(manifest.files)} files match"
    checked += f", and the events support ε = {epsilon:.6g}, δ = {delta:g}." if statement.private else "."
    return Report(data | {"faults": []}, paragraphs("\n\n".join([checked, *statement.in_words()])))


def budget(args: Namespace) -> Report:
    check_delta(args.delta)
    shuffled = args.batching == "shuffle"
    given = (args.epochs is not None, args.sample_rate is not None, args.steps is not None)
    if given != (shuffled, not shuffled, not shuffled):
        raise InputError("Give --sample-rate and --steps for Poisson batches, or --batching shuffle and --epochs.")
    # A shuffled epoch earns no amplification: it is one query over everyone.
    rate = 1.0 if shuffled else args.sample_rate
    count = check_whole("--epochs", args.epochs) if shuffled else check_whole("--steps", args.steps, most=10**7)
    if not 0 < rate <= 1:
        raise InputError(
            f"--sample-rate must be above 0 and at most 1, not {rate}. It is the batch size over the units."
        )
    if args.sigma is not None and not 1e-6 <= args.sigma <= 1e9:
        raise InputError(f"--sigma must be from 1e-6 to 1e9, not {args.sigma}.")
    if args.eps is not None and not Budget(args.eps, args.delta).private:
        raise InputError("--eps inf needs no noise. Give a finite --eps.")

    from privateset.privacy import accounting

    if args.sigma is None:
        event = accounting.calibrate(args.eps, args.delta, rate, count)
    else:
        event = Event("gaussian", args.sigma, rate, count)
    epsilon = accounting.epsilon([event], args.delta, args.eps)
    data = {"epsilon": epsilon, "delta": args.delta, "sigma": event.noise_multiplier}
    text = f"A noise multiplier of {event.noise_multiplier:.5g} gives ε = {epsilon:.4f} at δ = {args.delta:g}."
    if shuffled:
        data["rho"] = accounting.rho([event])
        text += f" In zCDP, ρ = {data['rho']:.4f}."
    return Report(data, text)
