"""One function a command, from parsed flags to a report. Each imports what it needs, so light ones start at once."""

import math
from argparse import Namespace
from collections.abc import Sequence
from textwrap import shorten
from typing import TYPE_CHECKING, Any

import privateset
from privateset.cli.console import Report, paragraphs, table
from privateset.cli.flags import keywords
from privateset.cli.scores import scored
from privateset.privacy.stages import epsilon_to_json
from privateset.releases.history import ADVICE
from privateset.releases.release import Manifest, free_picture
from privateset.system.errors import InputError
from privateset.system.files import resolve
from privateset.system.labelling import Modality
from privateset.system.options import STRATEGIES
from privateset.system.run_options import PROVENANCE

if TYPE_CHECKING:
    from privateset import Coreset


def check_arch(arch: str) -> None:
    """Refuse an unknown architecture now, for a script that would only meet it after spending."""
    from privateset.models.architecture import architectures

    architectures(arch)


def _warned(warnings: Sequence[str]) -> list[str]:
    return [paragraphs(f"Warning: {text}") for text in warnings]


def released(coreset: "Coreset", out: str) -> Report:
    data: dict[str, Any] = {
        "out": out,
        "epsilon": epsilon_to_json(coreset.epsilon),
        "delta": coreset.delta,
        "samples": len(coreset),
    }
    preview = "coreset.csv" if coreset.modality == Modality.TEXT else "preview.png"
    text = f"{paragraphs(coreset.guarantee)}\n\nWrote {len(coreset)} samples to {out}. Its {preview} shows them."
    data |= {"classes": coreset.classes, "guarantee": coreset.guarantee, "warnings": coreset.warnings}
    return Report(data, "\n\n".join([*_warned(coreset.warnings), text]))


def distill(args: Namespace) -> Report:
    return released(privateset.distill(**keywords(args)), args.out)


def synthesise(args: Namespace) -> Report:
    return released(privateset.synthesise(**keywords(args)), args.out)


def generate(args: Namespace) -> Report:
    return released(privateset.generate(**keywords(args)), args.out)


def publish(args: Namespace) -> Report:
    model = privateset.publish(**keywords(args))
    data = {"out": args.out, "epsilon": epsilon_to_json(model.epsilon), "delta": model.delta, "classes": model.classes}
    text = f"{paragraphs(model.guarantee)}\n\nWrote the model to {args.out}. Its README.md shows how to load it."
    data |= {
        "epochs": model.recipe["settings"]["epochs_run"],
        "guarantee": model.guarantee,
        "warnings": model.warnings,
    }
    return Report(data, "\n\n".join([*_warned(model.warnings), text]))


def continual(args: Namespace) -> Report:
    course = privateset.continual(**keywords(args))
    release, curves = released(course.coreset, args.out), {"replay": course.accuracy, **course.baselines}
    rows = [["After the task", *(STRATEGIES[name] for name in curves)]]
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


def evaluate(args: Namespace) -> Report:
    from privateset.releases.model import open_release

    coreset, options = open_release(args.release), keywords(args, "release")
    if coreset.recipe.get("method") in ("finetune", "evolve", "keywords") and args.lengths is None:
        options["lengths"] = free_picture(resolve(args.release), "lengths")
    report = scored(privateset.evaluate(coreset, **options))
    if plot := options["lengths"]:
        return Report(report.data | {"lengths": str(plot)}, f"{report.text} Nor is the plot of lengths, {plot}.")
    return report


def inspect(args: Namespace) -> Report:
    from privateset.cli.inspection import in_text

    data = privateset.inspect(**keywords(args))
    return Report(data, "\n\n".join([*_warned(data.get("plan", {}).get("warnings", ())), *in_text(data)]))


def split(args: Namespace) -> Report:
    from privateset.jobs.split import split

    data = split(**keywords(args))
    rows = [["Class", "Train", "Test"]]
    rows += [
        [name, *(f"{data[side]['classes'][name]:,}" for side in ("train", "test"))] for name in data["train"]["classes"]
    ]
    rows += [[f"All {what}", *(f"{data[side][what]:,}" for side in ("train", "test"))] for what in ("records", "units")]
    text = f"Wrote train.csv and test.csv to {args.out}. They are as private as the data."
    if data["dropped"]:
        text += f" {data['dropped']:,} copies were left out."
    if data["flags"]:
        text += f" Every command will read them with {data['flags']}"
    return Report(data, f"{table(rows)}\n\n{text}")


def export(args: Namespace) -> Report:
    coreset = privateset.load(args.release)
    privateset.export(coreset, args.to, args.out)
    return Report({"out": args.out, "samples": len(coreset)}, f"Wrote {len(coreset)} samples to {args.out}.")


def verify(args: Namespace) -> Report:
    data, manifest = privateset.verify(args.release, args.fingerprint), Manifest.read(args.release)
    if data["faults"]:
        return Report(data, "\n- ".join([f"{args.release} FAILED verification:", *data["faults"]]), True)
    statement, checked = manifest.statement, f"The hashes of {len(manifest.files)} files match"
    checked += (
        f", and the events support ε = {data['epsilon']:.6g}, δ = {data['delta']:g}." if statement.private else "."
    )
    parts = [checked, f"Fingerprint: {data['fingerprint']}", *statement.in_words()]
    if data["questions"]:
        parts.append(f"An earlier version of privateset read its records, so ask its maker these questions. {ADVICE}")
        parts += [f"- {question}" for question in data["questions"]]
    return Report(data, paragraphs("\n\n".join(parts)))


def report(args: Namespace) -> Report:
    data = privateset.report(**keywords(args))
    stop = data["level"] == "stop"
    if data["safe_to_send"]:
        sending = "That page holds nothing private, and can go with the release."
    elif args.train is None:
        sending = "Send neither that page nor the release."
    else:
        sending = "It is PRIVATE: keep it with the data."
    lines = [data["verdict"], *(f"- {finding}" for finding in data["findings"]), f"Wrote {args.out}. {sending}"]
    return Report(data, paragraphs("\n\n".join(lines)), failed=stop)


def ledger(args: Namespace) -> Report:
    from privateset.privacy.ledger import summary

    data, parts = summary(resolve(args.file)), []
    for entry in data["releases"]:
        head = f"{(entry['time'] or 'No date')[:10]}  {entry['method'] or 'A run'}"
        notes = {name: entry[name] for name in PROVENANCE if entry[name]} | {
            "fingerprint": entry["fingerprint"] or "none"
        }
        lines = (f"  {name.capitalize()}: {text}" for name, text in notes.items())
        parts.append("\n".join([f"{head}  ε = {entry['epsilon']:g}, δ = {entry['delta']:g}", *lines]))
    text = f"Spent for the unit {data['unit']}: ε = {data['epsilon']:g}, δ = {data['delta']:g}. "
    text += (
        "No total is set." if data["left"] is None else f"Of ε = {data['total_epsilon']:g}, {data['left']:g} is left."
    )
    return Report(data, "\n\n".join([*parts, text]))


def count(args: Namespace) -> Report:
    options = keywords(args, "by_class")
    counts = privateset.histogram(**options) if args.by_class else {"Units": privateset.count(**options)}
    error = math.log(20) / args.eps
    data: dict[str, Any] = {"counts": counts} if args.by_class else {"count": counts["Units"]}
    text = table([[name, f"{value:,.1f}"] for name, value in counts.items()])
    if math.isfinite(args.eps):
        text += f"\n\nThis is private with ε = {args.eps:g} and δ = 0. "
        text += f"A count is within {error:,.1f} of the truth, 19 times in 20."
    return Report(data | {"epsilon": epsilon_to_json(args.eps), "delta": 0.0, "error": error}, text)


def budget(args: Namespace) -> Report:
    from privateset.cli import budget

    return budget.report(args)


def audit(args: Namespace) -> Report:
    from privateset.cli import audit

    return audit.report(args)
