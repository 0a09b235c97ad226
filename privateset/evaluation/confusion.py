"""The picture of the scores' confusion matrices."""

from collections.abc import Sequence
from pathlib import Path

from privateset.evaluation.advice import ROUTES_IN_WORDS
from privateset.evaluation.encoder_students import ENCODER_STUDENTS
from privateset.evaluation.scoring import Score
from privateset.releases.coreset import Coreset, labelling_of
from privateset.releases.model import Model
from privateset.system.command_options import TEACHER
from privateset.system.files import staged, writing


def draw_confusion_matrices(scores: Sequence[Score], release: Coreset | Model, path: Path) -> None:
    """Draw one panel for each score, and one for each baseline on all the real records."""
    from privateset.rendering.pictures import draw_confusion  # matplotlib is slow to import.

    panels = []
    for result in scores:
        classes = labelling_of(release).columns[result.column] if result.column else release.classes
        # The release's own model was not trained for this score, so its title names no training set.
        training_set = None if result.route == TEACHER else ROUTES_IN_WORDS[str(result.route)]
        panels.append((_title(result, training_set), result.confusion, classes))
        if result.real is not None:
            baseline = (_title(result.real, "real data"), result.real.confusion, classes)
            # A student has one baseline for all its routes.
            if baseline not in panels:
                panels.append(baseline)

    with writing(path), staged(path) as draft:
        draw_confusion(panels, draft)


def _title(result: Score, training_set: str | None) -> str:
    title = result.arch
    if result.protocol in ENCODER_STUDENTS:
        title += f" of {result.encoder}"
    if training_set is not None:
        title += f" trained on {result.trained_on or training_set}"
    return f"{title}: {result.accuracy:.1f}%"
