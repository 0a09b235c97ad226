"""What a release teaches by each route: `python experiments/teachers.py --data brain=FOLDER --data sst2=FOLDER`."""

from dataclasses import replace

from harness.command import main
from harness.tables import Cell, Entry, Release, Table

BRAIN = Release("routes", "brain", 4)
IMAGES = {"Brain MRI, ε = 4": (BRAIN, 3), "EuroSAT, ε = 1": (Release("routes", "eurosat", 1), 1)}
TEXTS = {
    "Ten intents, ε = 4": (Release("routes", "banking77", 4, (("intents", 10), ("samples", 100))), 3),
    "SST-2, ε = 4": (Release("routes", "sst2", 4), 1),
    "Yelp's categories, ε = 4": (Release("routes", "yelp", 4), 1),
    "All 77 intents, ε = 8": (Release("routes", "banking77", 8, (("samples", 770), ("teacher_only", True))), 1),
}
TEXT_STUDENTS = {"tfidf": "TF-IDF", "e5": "Probe on e5-small-v2"}

# Each row's name and figure.
IMAGE_ROUTES = {
    "The samples": "samples",
    "The transfer set": "transfer",
    "The same, with hard labels": "transfer hard",
    "200 unlabelled images": "few",
    "1,000 unlabelled images": "unlabelled",
    "The last, with hard labels": "unlabelled hard",
    "As many real records as samples": "as many",
    "All the real records": "all",
}
TEXT_ROUTES = {
    "the readable texts": "samples",
    "the transfer set": "transfer",
    "its hard labels": "transfer hard",
    "as many real texts as readable ones": "as many",
    "all the real texts": "all",
}


def row(title: str, name: str, columns: dict[str, tuple[Release, int]]) -> list[Entry]:
    return [title, *(Cell(release, "routes", "probe", count, figure=name) for release, count in columns.values())]


def images() -> Table:
    rows = [row(title, f"resnet50 {name}", IMAGES) for title, name in IMAGE_ROUTES.items()]
    many = Cell(replace(BRAIN, options=(("spc", 50),)), "routes", "probe", figure="resnet50 samples")
    rows.insert(1, ["50 samples per class", many, ""])
    return Table("teachers: images", ["Taught by", *IMAGES], [row("The teacher itself", "teacher", IMAGES), *rows])


def networks() -> Table:
    rows: list[list[Entry]] = []
    for title, arch, student in (
        ("MobileNetV3, fine-tuned", "finetune", "mobilenet"),
        ("ConvNet", "convnet", "convnet"),
    ):
        names = [f"{student} {name}" for name in ("unlabelled", "unlabelled hard", "as many", "all")]
        rows.append([title, *(Cell(BRAIN, "routes", arch, figure=name) for name in names)])
    return Table("teachers: networks", ["Brain MRI", "1,000 unlabelled", "Hard labels", "40 real", "All real"], rows)


def texts() -> Table:
    rows = [row("The teacher itself", "teacher", TEXTS)]
    for student, student_title in TEXT_STUDENTS.items():
        rows += [row(f"{student_title}: {title}", f"{student} {name}", TEXTS) for title, name in TEXT_ROUTES.items()]
    return Table("teachers: text", ["", *TEXTS], rows)


TABLES = [images(), networks(), texts()]

if __name__ == "__main__":
    main(TABLES)
