"""What loading, `verify` and `report` need to know about the method that made a release.

A method with no row in the table has the defaults: it releases samples, needs no particular setting, must have paid
for a Gaussian query, and gets no tighter limit on attacks than its (ε, δ) gives.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class MethodTraits:
    """The facts that hold for every release of one method.

    Attributes:
        required_settings: The keys that its recipe's settings must have, because a command reads them.
        releases_model: It releases a classifier's weights in place of samples.
        only_text: Its releases are always text.
        tied_to_text_encoder: What it releases for text, whether embeddings or weights, is of use only with the
            encoder that its settings name.
        has_tasks: Its settings list tasks, each of which covers the records of some of the classes.
        has_parts: Its settings list the recipes of the releases that it combines.
        length_setting: A setting that, at 0, makes it leave a public model as it is and take no Gaussian query.
        never_subsamples: Each of its Gaussian sums takes every unit, whatever the noisy size.
        samples_follow_shares: Its classes get samples in proportion to their noisy sizes.
    """

    required_settings: tuple[str, ...] = ()
    releases_model: bool = False
    only_text: bool = False
    tied_to_text_encoder: bool = False
    has_tasks: bool = False
    has_parts: bool = False
    length_setting: str | None = None
    never_subsamples: bool = False
    samples_follow_shares: bool = False


_TRAITS = {
    "distill": MethodTraits(tied_to_text_encoder=True),
    "publish": MethodTraits(
        required_settings=("arch", "batching", "schedule", "epochs_run"),
        releases_model=True,
        tied_to_text_encoder=True,
    ),
    "continual": MethodTraits(has_tasks=True),
    "combine": MethodTraits(required_settings=("disjoint",), has_parts=True),
    "finetune": MethodTraits(only_text=True, length_setting="epochs", samples_follow_shares=True),
    "evolve": MethodTraits(only_text=True, length_setting="rounds", never_subsamples=True, samples_follow_shares=True),
    "merf": MethodTraits(samples_follow_shares=True),
    "keywords": MethodTraits(
        required_settings=(
            "model",
            "encoder",
            "encoder_is_folder",
            "encoder_fingerprint",
            "terms",
            "about",
            "examples",
            "drafts",
            "temperature",
            "max_tokens",
        ),
        only_text=True,
        never_subsamples=True,
    ),
}


def traits_of(method: str) -> MethodTraits:
    return _TRAITS.get(method, MethodTraits())
