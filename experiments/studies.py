"""Sites, tasks, grades and the forecast: `python experiments/studies.py --data brain=FOLDER --data yelp=FOLDER`."""

from harness.command import main
from harness.studies import FORECAST_EPSILONS
from harness.tables import Cell, Entry, Release, Table

TEN_INTENTS = ("intents", 10)
SITES = {
    "Four sites, 2,000 brain scans": Release("sites", "brain", 4, (("records", 2000), ("sites", 4))),
    "Two sites, the ten intents": Release("sites", "banking77", 4, (TEN_INTENTS, ("sites", 2))),
}
SITE_FIGURES = {
    "One site alone": "one",
    "That site, joined with one of 200 records at ε = 1": "with small",
    "All the sites, dealt at random": "joined",
    "All the sites, each lacking a class": "lacking",
    "One release from the pooled records": "pooled",
}
FORECASTS = {
    "Brain MRI": Release("forecast", "brain", 4, (("runs", 2),)),
    "EuroSAT": Release("forecast", "eurosat", 4, (("runs", 2),)),
    "The ten intents": Release("forecast", "banking77", 4, (TEN_INTENTS, ("runs", 2))),
}


def cell(release: Release, name: str, releases: int = 1) -> Cell:
    return Cell(release, "study", "teacher", releases, figure=name)


def sites() -> Table:
    rows: list[list[Entry]] = []
    for title, name in SITE_FIGURES.items():
        rows.append([title, *(cell(release, name, 3) for release in SITES.values())])
    return Table("studies: sites", ["Teacher, ε = 4", *SITES], rows)


def tasks() -> Table:
    rows: list[list[Entry]] = []
    for title, release in (("Brain MRI", Release("tasks", "brain", 4)), ("EuroSAT", Release("tasks", "eurosat", 4))):
        rows.append([title, cell(release, "joined"), cell(release, "pooled")])
    return Table("studies: tasks", ["Teacher, ε = 4", "Joined from tasks of two classes", "From one release"], rows)


def grades() -> Table:
    names = ("ordered kappa", "unordered kappa", "ordered error", "unordered error")
    rows: list[list[Entry]] = []
    for eps in (1, 4):
        release = Release("grades", "yelp", eps, (("label", "stars"), ("tested", 2000)))
        rows.append([f"ε = {eps}", *(cell(release, name, 3) for name in names)])
    return Table("studies: grades", ["Yelp's stars", "Kappa, `--ordered`", "Without", "Mean error", "Without"], rows)


def forecasts() -> Table:
    names = [f"{kind} {eps:g}" for eps in FORECAST_EPSILONS for kind in ("forecast", "real")]
    header = [title for eps in FORECAST_EPSILONS for title in (f"Forecast at ε = {eps:g}", "Real")]
    rows: list[list[Entry]] = []
    for title, release in FORECASTS.items():
        rows.append([title, *(cell(release, name) for name in names)])
    return Table("studies: forecast", ["", *header], rows)


TABLES = [sites(), tasks(), grades(), forecasts()]

if __name__ == "__main__":
    main(TABLES)
