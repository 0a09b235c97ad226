"""The command line of every table's script, and of `scripts/reproduce`."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

from privateset import InputError
from privateset.cli.console import guarded
from privateset.cli.flags import Parser

from harness.measure import Bench, read_results
from harness.tables import NAMES, TEXTS, Results, Table

ROOT = Path(__file__).resolve().parents[2]
RESULTS = ROOT / "experiments" / "results" / "tables.json"
PAGE = ROOT / "docs" / "results.md"


def rendered(page: str, tables: Sequence[Table], results: Results) -> str:
    """`page` with each table between its two marks."""
    for table in tables:
        found = re.search(f"<!-- {table.name} -->\n(.*?)<!-- end -->", page, re.DOTALL)
        if found is None:
            raise InputError(f"{PAGE} has no place for a table. Add <!-- {table.name} --> and <!-- end --> to it.")
        page = f"{page[: found.start(1)]}\n{table.markdown(results, for_manual=True)}\n\n{page[found.end(1) :]}"
    return page


def _parser(names: Sequence[str]) -> Parser:
    parser = Parser(description="Measure the cells that have no result yet, then render the tables and plots.")
    add = parser.add_argument
    add("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(names)} (default: all)")
    add("--data", action="append", default=[], metavar="NAME=PATH", help="a benchmark's copy; text needs one")
    add("--only", default="", metavar="REGEX", help="measure only the cells whose keys in the results match")
    add("--full", action="store_true", help="the paper protocol for quick, and the long cells")
    add("--render", action="store_true", help="measure nothing")
    add(
        "--results", type=Path, default=RESULTS, metavar="FILE.json", help="keep results here, and leave the docs alone"
    )
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    return parser


def _run(known: Sequence[Table], arguments: Sequence[str] | None) -> int:
    names = list(dict.fromkeys(table.name.split(":")[0] for table in known))
    args = _parser(names).parse(arguments)
    paths = {name: path for name, _, path in (text.partition("=") for text in args.data)}
    if unknown := set(args.tables) - set(names):
        raise InputError(f"There is no table {min(unknown)!r}. Choose from {', '.join(names)}.")
    if not (set(paths) <= set(NAMES) and all(paths.values())):
        raise InputError(f"--data must be NAME=PATH, with one of the names {', '.join(NAMES)}.")
    try:
        wanted = re.compile(args.only)
    except re.error as error:
        raise InputError(f"--only must be a regular expression: {error}.") from None

    tables = [table for table in known if table.name.split(":")[0] in (args.tables or names)]
    path = args.results.resolve()
    bench = Bench(path, ROOT / "runs" / "tables" if path == RESULTS else path.with_suffix(".runs"), paths, args.device)
    cells = [
        cell.in_full() if args.full and table.prefer_full else cell
        for table in tables
        for cell in table.cells()
        if not args.render and (args.full or not cell.heavy)
    ]
    if absent := sorted({cell.release.data for cell in cells} & TEXTS.keys() - paths.keys()):
        print(f"Skipping {', '.join(absent)}: give --data NAME=FOLDER, with a train and a test table.", file=sys.stderr)
        cells = [cell for cell in cells if cell.release.data not in absent]
    # Every cell gets its first release before any gets a second.
    for seed in range(max((cell.releases for cell in cells), default=0)):
        for cell in cells:
            if seed < cell.releases and wanted.search(f"{cell.key} {seed}"):
                bench.measure(cell, seed)

    results = read_results(path)
    for table in tables:
        print(f"\n{table.name}\n\n{table.markdown(results)}")
        if table.plot:
            table.plot(results, (PAGE if path == RESULTS else path).with_name(f"{table.name.split(':')[0]}.png"))
    if path == RESULTS:
        PAGE.write_text(rendered(PAGE.read_text(encoding="utf-8"), tables, results), encoding="utf-8")
    return 0


def main(tables: Sequence[Table], arguments: Sequence[str] | None = None) -> None:
    sys.exit(guarded(lambda: _run(tables, arguments)))
