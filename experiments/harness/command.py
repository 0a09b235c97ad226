"""The command line of every table's script, and of `scripts/reproduce`."""

import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from privateset import InputError
from privateset.cli.console import guarded
from privateset.cli.flags import Parser

from harness.measure import Bench, read_results
from harness.tables import LOCAL, NAMES, Cell, Results, Table

ROOT = Path(__file__).resolve().parents[2]
RESULTS = ROOT / "experiments" / "results" / "tables.json"
PAGE = ROOT / "docs" / "results.md"


def rendered(page: str, tables: Sequence[Table], results: Results) -> str:
    """`page` with each table between its two marks."""
    for table in tables:
        place = re.search(f"<!-- {table.name} -->\n(.*?)<!-- end -->", page, re.DOTALL)
        if place is None:
            raise InputError(f"{PAGE} has no place for a table. Add <!-- {table.name} --> and <!-- end --> to it.")
        page = f"{page[: place.start(1)]}\n{table.markdown(results, for_manual=True)}\n\n{page[place.end(1) :]}"
    return page


def _parser(names: Sequence[str]) -> Parser:
    parser = Parser(description="Measure the cells that have no result yet, then render the tables and plots.")
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(names)} (default: all)")
    parser.add_argument(
        "--data", action="append", default=[], metavar="NAME=PATH", help="a benchmark's copy; some need one"
    )
    parser.add_argument(
        "--only", default="", metavar="REGEX", help="measure only the cells whose keys in the results match"
    )
    parser.add_argument("--full", action="store_true", help="the paper protocol for quick, and the long cells")
    parser.add_argument("--render", action="store_true", help="measure nothing")
    parser.add_argument(
        "--results", type=Path, default=RESULTS, metavar="FILE.json", help="keep results here, and leave the docs alone"
    )
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    return parser


def _data_paths(given: Sequence[str]) -> dict[str, str]:
    """The values of `--data`, as each benchmark's path."""
    paths = {}
    for text in given:
        name, _, path = text.partition("=")
        if name not in NAMES or not path:
            raise InputError(f"--data must be NAME=PATH, with one of the names {', '.join(NAMES)}.")
        paths[name] = path
    return paths


def _pattern(only: str) -> re.Pattern[str]:
    try:
        return re.compile(only)
    except re.error as error:
        raise InputError(f"--only must be a regular expression: {error}.") from None


def _cells_to_measure(tables: Sequence[Table], full: bool, paths: Mapping[str, str]) -> list[Cell]:
    """The tables' cells, apart from the heavy ones unless `full`, and those on local data that have no path."""
    cells = []
    for table in tables:
        for cell in table.cells():
            if full and table.prefer_full:
                cells.append(cell.in_full())
            elif full or not cell.heavy:
                cells.append(cell)
    needed = {cell.release.data for cell in cells if cell.release.data in LOCAL}
    absent = sorted(needed - paths.keys())
    if absent:
        print(f"Skipping {', '.join(absent)}: give --data NAME=FOLDER, with a train and a test part.", file=sys.stderr)
    return [cell for cell in cells if cell.release.data not in absent]


def _measure(bench: Bench, cells: Sequence[Cell], wanted: re.Pattern[str]) -> None:
    """Measure the cells whose keys match. Every cell gets its first release before any gets a second."""
    for seed in range(max((cell.releases for cell in cells), default=0)):
        for cell in cells:
            if seed < cell.releases and wanted.search(f"{cell.key} {seed}"):
                bench.measure(cell, seed)


def _render(tables: Sequence[Table], path: Path) -> None:
    """Print the tables and draw their plots. Only the project's own results go into the manual."""
    results = read_results(path)
    is_for_manual = path == RESULTS
    plot_folder = PAGE.parent if is_for_manual else path.parent
    for table in tables:
        print(f"\n{table.name}\n\n{table.markdown(results)}")
        if table.plot:
            table.plot(results, plot_folder / f"{table.script}.png")
    if is_for_manual:
        PAGE.write_text(rendered(PAGE.read_text(encoding="utf-8"), tables, results), encoding="utf-8")


def _run(known: Sequence[Table], arguments: Sequence[str] | None) -> int:
    names = list(dict.fromkeys(table.script for table in known))
    args = _parser(names).parse(arguments)
    unknown = set(args.tables) - set(names)
    if unknown:
        raise InputError(f"There is no table {min(unknown)!r}. Choose from {', '.join(names)}.")
    tables = [table for table in known if table.script in (args.tables or names)]
    paths = _data_paths(args.data)
    wanted = _pattern(args.only)

    results = args.results.resolve()
    if not args.render:
        runs = ROOT / "runs" / "tables" if results == RESULTS else results.with_suffix(".runs")
        _measure(Bench(results, runs, paths, args.device), _cells_to_measure(tables, args.full, paths), wanted)
    _render(tables, results)
    return 0


def main(tables: Sequence[Table], arguments: Sequence[str] | None = None) -> None:
    sys.exit(guarded(lambda: _run(tables, arguments)))
