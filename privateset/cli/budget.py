"""The result of `budget`, in words."""

from privateset.cli.console import Json, counted, paragraphs


def describe_budget(result: Json, schedule: str | None) -> str:
    """Describe what `privateset.budget` returned for a run with this `--schedule`."""
    text = f"A noise multiplier of {result['sigma']:.5g}"
    if "epochs" in result:
        if result["last_sigma"] < result["sigma"]:
            text += f", falling to {result['last_sigma']:.5g}"
        text += f" over {counted(result['epochs'], 'epoch')}"
    text += f" gives ε = {result['epsilon']:.4f} at δ = {result['delta']:g}."

    if "rho" in result:
        text += f" In zCDP, ρ = {result['rho']:.4f}, whose usual conversion gives {result['epsilon_from_rho']:.4f}."
    if "epsilon_if_sampled" in result:
        text += f" Poisson batches would cost {result['epsilon_if_sampled']:.4f}, which a shuffled run cannot claim."
    if schedule == "validation":
        text += " That is if accuracy stalls at every look. Otherwise the same budget buys more epochs."
    if "plot" in result:
        text += f"\n\nThe plot is {result['plot']}."
    return paragraphs(text)
