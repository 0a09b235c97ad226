"""How a notebook shows scores."""

from privateset.evaluation.advice import ROUTES_IN_WORDS, advise
from privateset.evaluation.scoring import Score
from privateset.system.command_options import TEACHER


class Scores(list[Score]):
    """What `evaluate` returns. It is a list, which a notebook shows as a table."""

    def _repr_html_(self) -> str:
        from privateset.rendering.pages import render

        rows = [["Model", "Taught by", "Balanced", "95% interval", "Hard labels", "As many real", "All real"]]
        rows += map(_as_row, self)
        sentences = ["These figures come from real data without noise, so keep them with the data."]
        if len({score.route for score in self}) > 1:
            sentences.insert(0, advise(self).conclusion)
        return render("table.html", {"caption": "Test accuracy in percent", "rows": rows, "sentences": sentences})


def _as_row(score: Score) -> list[str]:
    model = score.arch
    taught_by = "the records, with noise"
    if score.route != TEACHER:
        taught_by = ROUTES_IN_WORDS[str(score.route)]
        if score.encoder:
            model += f" on {score.encoder}, {'matched' if score.matched else 'unseen'}"
    if score.column not in (None, "label"):
        model += f" ({score.column})"
    if score.trained_on == "embeddings":
        taught_by += ", as embeddings"
    low, high = score.interval or (0, 100)
    others = (score.hard_labels, score.real_subset, score.real)
    beside = ["" if other is None else f"{other.balanced_accuracy:.1f}" for other in others]
    return [model, taught_by, f"{score.balanced_accuracy:.1f}", f"{low:.1f} to {high:.1f}", *beside]
