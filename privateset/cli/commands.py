"""One function for each command. It makes the Python call of the same name, and puts the result into words.

Whatever needs torch is imported by the command that uses it, so that `--help` and the light commands start at once.
"""

import math
import textwrap
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

import privateset
from privateset.cli.budget import describe_budget
from privateset.cli.console import Json, Output, counted, paragraphs, table, warning_paragraphs
from privateset.cli.flags import keywords
from privateset.cli.scores import scored
from privateset.privacy.stages import epsilon_to_json
from privateset.releases.history import ADVICE
from privateset.releases.pictures import free_picture
from privateset.releases.release import Manifest
from privateset.system.files import resolve
from privateset.system.labelling import Modality
from privateset.system.memory import in_bytes
from privateset.system.options import STRATEGIES
from privateset.system.run_options import PROVENANCE

if TYPE_CHECKING:
    from privateset import Coreset, Course, Model

# In the table of `continual`, a task's list of classes is cut to so many characters.
MAX_TASK_NAME_LENGTH = 50


def check_arch(arch: str) -> None:
    """Refuse an unknown architecture now, for a script that would only meet it after spending."""
    from privateset.models.architecture import architectures

    architectures(arch)


def released(coreset: "Coreset", out: str) -> Output:
    """The output of a command that wrote `coreset` to the folder `out`."""
    data = {
        "out": out,
        "epsilon": epsilon_to_json(coreset.epsilon),
        "delta": coreset.delta,
        "samples": len(coreset),
        "classes": coreset.classes,
        "guarantee": coreset.guarantee,
        "warnings": coreset.warnings,
    }
    preview = "coreset.csv" if coreset.modality == Modality.TEXT else "preview.png"
    written = f"Wrote {len(coreset):,} samples to {out}. Its {preview} shows them."
    if coreset.teacher_weights:
        written += (
            " The release also has a teacher, a private classifier that teaches other models far more than samples "
            "do. Its README.md shows how, and `privateset evaluate` scores each way."
        )
    return Output(data, _under_guarantee(coreset, paragraphs(written)))


def _under_guarantee(release: "Coreset | Model", what_was_written: str) -> str:
    return "\n\n".join([*warning_paragraphs(release.warnings), paragraphs(release.guarantee), what_was_written])


def distill(args: Namespace) -> Output:
    return released(privateset.distill(**keywords(args)), args.out)


def synthesise(args: Namespace) -> Output:
    return released(privateset.synthesise(**keywords(args)), args.out)


def expand(args: Namespace) -> Output:
    return released(privateset.expand(**keywords(args)), args.out)


def predict(args: Namespace) -> Output:
    data = privateset.predict(**keywords(args))
    rows = [["Label", "Records"], *([name, f"{count:,}"] for name, count in data["counts"].items())]
    text = f"Wrote {counted(data['records'], 'row')} to {args.out}, with the labels in {data['label_column']}."
    if data["skipped"]:
        text += f" {len(data['skipped']):,} could not be read, and have no prediction."
    text += " The file is as private as the data, and no guarantee covers it."
    return Output(data, f"{table(rows)}\n\n{text}")


def generate(args: Namespace) -> Output:
    return released(privateset.generate(**keywords(args)), args.out)


def publish(args: Namespace) -> Output:
    model = privateset.publish(**keywords(args))
    data = {
        "out": args.out,
        "epsilon": epsilon_to_json(model.epsilon),
        "delta": model.delta,
        "classes": model.classes,
        "epochs": model.spec.settings.epochs_run,
        "guarantee": model.guarantee,
        "warnings": model.warnings,
    }
    text = _under_guarantee(model, f"Wrote the model to {args.out}. Its README.md shows how to load it.")
    return Output(data, text)


def continual(args: Namespace) -> Output:
    course = privateset.continual(**keywords(args))
    release = released(course.coreset, args.out)
    data = release.data | {
        "tasks": course.tasks,
        "accuracy": course.accuracy,
        "baselines": course.baselines,
        "protocol": args.protocol,
        "plot": str(course.plot),
        "private": False,
    }
    parts = [
        release.text,
        f"Mean test accuracy over the tasks so far, in percent, {args.protocol} protocol:",
        _accuracy_by_task(course),
        f"These figures come from real data without noise. They are not private, nor is {course.plot}.",
    ]
    return Output(data, "\n\n".join(parts))


def _accuracy_by_task(course: "Course") -> str:
    curves = {"replay": course.accuracy, **course.baselines}
    rows = [["After the task", *(STRATEGIES[strategy] for strategy in curves)]]
    for index, classes in enumerate(course.tasks):
        name = textwrap.shorten(", ".join(classes), MAX_TASK_NAME_LENGTH, placeholder=" …")
        accuracies = [f"{curve[index]:.1f}" for curve in curves.values()]
        rows.append([f"{index + 1}: {name}", *accuracies])
    return table(rows)


def combine(args: Namespace) -> Output:
    return released(privateset.combine(**keywords(args)), args.out)


def evaluate(args: Namespace) -> Output:
    from privateset.evaluation.text import is_generated_text
    from privateset.releases.loading import open_release

    release = open_release(args.release)
    lengths = args.lengths
    if lengths is None and is_generated_text(release):
        lengths = free_picture(resolve(args.release), "lengths")

    return scored(privateset.evaluate(release, lengths=lengths, **keywords(args, "release", "lengths")), lengths)


def inspect(args: Namespace) -> Output:
    from privateset.cli.inspection import describe_inspection

    plot = args.plot
    if plot is None and args.forecast:
        plot = free_picture(resolve("PRIVATE"), "forecast")
    data = privateset.inspect(plot=plot, **keywords(args, "plot"))
    return Output(data, describe_inspection(data))


def split(args: Namespace) -> Output:
    data = privateset.split(**keywords(args))
    train = data["train"]
    test = data["test"]
    rows = [["Class", "Train", "Test"]]
    for name in train["classes"]:
        rows.append([name, f"{train['classes'][name]:,}", f"{test['classes'][name]:,}"])
    rows.append(["All records", f"{train['records']:,}", f"{test['records']:,}"])
    rows.append(["All units", f"{train['units']:,}", f"{test['units']:,}"])

    text = f"Wrote train.csv and test.csv to {args.out}. They are as private as the data."
    if data["dropped"]:
        text += f" {data['dropped']:,} copies were left out."
    if data["flags"]:
        text += f" Every command will read them with {data['flags']}"
    return Output(data, f"{table(rows)}\n\n{text}")


def export(args: Namespace) -> Output:
    coreset = privateset.load(args.release)
    privateset.export(coreset, args.to, args.out)
    return Output({"out": args.out, "samples": len(coreset)}, f"Wrote {len(coreset)} samples to {args.out}.")


def verify(args: Namespace) -> Output:
    data = privateset.verify(args.release, args.fingerprint)
    if data["faults"]:
        lines = [f"{args.release} FAILED verification:", *_bullets(data["faults"])]
        return Output(data, "\n".join(lines), failed=True)

    manifest = Manifest.read(args.release)
    checked = f"The hashes of {len(manifest.files)} files match"
    if manifest.statement.private:
        checked += f", and the events support ε = {data['epsilon']:.6g}, δ = {data['delta']:g}"
    parts = [f"{checked}.", f"Fingerprint: {data['fingerprint']}", *manifest.statement.in_words()]
    if data["questions"]:
        parts.append(f"An earlier version of privateset read its records, so ask its maker these questions. {ADVICE}")
        parts += _bullets(data["questions"])
    return Output(data, paragraphs("\n\n".join(parts)))


def _bullets(items: Sequence[str]) -> list[str]:
    return [f"- {item}" for item in items]


def report(args: Namespace) -> Output:
    data = privateset.report(**keywords(args))
    if data["safe_to_send"]:
        advice = "That page holds nothing private, and can go with the release."
    elif args.train is None:
        advice = "Send neither that page nor the release."
    else:
        advice = "It is PRIVATE: keep it with the data."
    parts = [data["verdict"], *_bullets(data["findings"]), f"Wrote {args.out}. {advice}"]
    return Output(data, paragraphs("\n\n".join(parts)), failed=data["level"] == "stop")


def ledger(args: Namespace) -> Output:
    data = privateset.ledger(**keywords(args))
    total = f"Spent for the unit {data['unit']}: ε = {data['epsilon']:g}, δ = {data['delta']:g}."
    if data["left"] is None:
        total += " No total is set."
    else:
        total += f" Of ε = {data['total_epsilon']:g}, {data['left']:g} is left."
    entries = [_ledger_entry(entry) for entry in data["releases"]]
    return Output(data, "\n\n".join([*entries, total]))


def _ledger_entry(entry: Json) -> str:
    date = entry["time"][: len("YYYY-MM-DD")] if entry["time"] else "No date"
    method = entry["method"] or "A run"
    lines = [f"{date}  {method}  ε = {entry['epsilon']:g}, δ = {entry['delta']:g}"]
    for note in PROVENANCE:
        if entry[note]:
            lines.append(f"  {note.capitalize()}: {entry[note]}")
    lines.append(f"  Fingerprint: {entry['fingerprint'] or 'none'}")
    return "\n".join(lines)


def cache(args: Namespace) -> Output:
    data = privateset.cache(**keywords(args))
    if data["folder"] is None:
        return Output(data, "The cache of features is turned off.")
    if args.clear:
        return Output(data, f"Deleted {in_bytes(data['cleared_bytes'])} of features from {data['folder']}.")
    text = f"{data['folder']} holds {in_bytes(data['bytes'])} of features, which are as private as the data."
    return Output(data, f"{text}\n`privateset cache --clear` deletes them.")


def count(args: Namespace) -> Output:
    data: Json
    if args.by_class:
        counts = privateset.histogram(**keywords(args, "by_class"))
        data = {"counts": counts}
    else:
        counts = {"Units": privateset.count(**keywords(args, "by_class"))}
        data = {"count": counts["Units"]}
    # Laplace noise of scale 1 / ε passes this once in 20 draws.
    error = math.log(20) / args.eps
    data |= {"epsilon": epsilon_to_json(args.eps), "delta": 0.0, "error": error}

    text = table([[name, f"{value:,.1f}"] for name, value in counts.items()])
    if math.isfinite(args.eps):
        text += f"\n\nThis is private with ε = {args.eps:g} and δ = 0. "
        text += f"A count is within {error:,.1f} of the truth, 19 times in 20."
    return Output(data, text)


def budget(args: Namespace) -> Output:
    data = privateset.budget(**keywords(args))
    return Output(data, describe_budget(data, args.schedule))


def audit(args: Namespace) -> Output:
    from privateset.cli.audit import describe_membership, describe_method_audit

    data = privateset.audit(**keywords(args))
    if args.release is None:
        return Output(data, describe_method_audit(data), failed=data["verdict"] == "failed")
    unit = Manifest.read(args.release).statement.unit
    return Output(data, describe_membership(data, unit))
