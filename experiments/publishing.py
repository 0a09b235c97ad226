"""Published models, and every method at equal ε: `python experiments/publishing.py`."""

from harness.command import main
from harness.tables import GREY, NAMES, Cell, Entry, Release, Table, distilled, figure, published

RUNS = 3
# Tramèr and Boneh (2021), at ε = 3.
PUBLISHED = {"a small CNN": (98.1, 86.0), "scattering features": (98.7, 89.7)}


def defaults() -> Table:
    ours = [*(Release("publish", data, 3) for data in GREY), Release("publish", "banking77", 8)]
    rows: list[list[Entry]] = [
        ["Ours", *(published(release, releases=RUNS) for release in ours)],
        ["Ours, seconds", *(published(release, "seconds") for release in ours)],
    ]
    rows += [[f"Tramèr and Boneh: {name}", *values, None] for name, values in PUBLISHED.items()]
    return Table(
        "publishing: defaults", ["", *(f"{NAMES[release.data]}, ε = {release.eps:g}" for release in ours)], rows
    )


def for_images() -> Table:
    columns = [(data, eps) for eps in (1, 10) for data in GREY]
    models = (published(Release("publish", data, eps)) for data, eps in columns)
    coresets = (Cell(distilled(data, eps)) for data, eps in columns)
    merf = (Cell(Release("generate", data, eps, (("method", "merf"),))) for data, eps in columns)
    rows: list[list[Entry]] = [
        ["`publish`", "One classifier, as accurate as can be", *models],
        ["`distill`", "100 images, to train small networks on from scratch", *coresets],
        ["`generate --method merf`", "Thousands of varied images", *merf],
    ]
    header = ["Images", "When the receiver needs", *(f"{NAMES[data]}, ε = {eps}" for data, eps in columns)]
    return Table("publishing: images", header, rows, prefer_full=False)


def for_text() -> Table:
    first = ("first", 1000)
    models = [
        Release("publish", "sst2", 8),
        Release("publish", "banking77", 8),
        Release("publish", "imdb", 8, (first,)),
    ]
    coresets = [distilled("sst2", 8), distilled("banking77", 8, spc=1), distilled("imdb", 8, first=1000)]

    embeddings = (figure(coreset, "embeddings accuracy") for coreset in coresets)
    words = (figure(coreset, "accuracy") for coreset in coresets)

    def written(method: str) -> list[Entry]:
        return [None, None, figure(Release("generate", "imdb", 8, (("method", method), first)), "accuracy")]

    rows: list[list[Entry]] = [
        ["`publish`", "One classifier, as accurate as can be", *map(published, models)],
        ["`distill`, embeddings", "A set to train on, with our encoder", *embeddings],
        ["`distill`, words", "Strings to train on, with our encoder", *words],
        ["`generate --method finetune`", "Sentences, from a model that you can train", *written("finetune")],
        ["`generate --method evolve`", "Sentences, from a model that you can only call", *written("evolve")],
    ]
    header = ["Text, ε = 8", "When the receiver needs", "SST-2", "Banking77", "1,000 IMDb reviews"]
    return Table("publishing: text", header, rows)


TABLES = [defaults(), for_images(), for_text()]

if __name__ == "__main__":
    main(TABLES)
