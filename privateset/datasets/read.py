"""Reading by a `ReadSpec`. Nothing here guesses, and no record changes how another is read."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from privateset.datasets import spec as layouts
from privateset.datasets.checks.collected import check_collected, check_records, sign_of_people
from privateset.datasets.findings import Findings
from privateset.datasets.folders import read_folder
from privateset.datasets.images.array_files import read_idx, read_npz
from privateset.datasets.images.arrays import read_given_arrays
from privateset.datasets.options import ReadOptions
from privateset.datasets.python.pairs import read_items
from privateset.datasets.records.collectors import Collector
from privateset.datasets.records.shards import own_shard
from privateset.datasets.result import ReadRecords
from privateset.datasets.spec import ReadSpec
from privateset.datasets.tables.image_table import read_image_table
from privateset.datasets.tables.text_table import read_text_table

# Each reader takes the layout that is its key.
READERS: dict[type, Callable[[Any, ReadOptions, Findings], Collector]] = {
    layouts.TextTable: read_text_table,
    layouts.ImageTable: read_image_table,
    layouts.Folder: read_folder,
    layouts.Npz: read_npz,
    layouts.Idx: read_idx,
    layouts.Arrays: read_given_arrays,
    layouts.Items: read_items,
}


def read_by(spec: ReadSpec, findings: Findings) -> ReadRecords:
    """This process's records, or one `InputError` that lists every problem."""
    reader = READERS[type(spec.layout)]
    collector = reader(spec.layout, spec.options, findings)
    sign = sign_of_people(spec.layout, collector)
    ownership = collector.ownership(sign)
    classified = [column.finish(ownership.owner) for column in collector.columns]
    check_collected(collector, ownership.owner, classified)
    findings.conclude()
    records = replace(collector.records(ownership, classified, sign), column_flags=spec.column_flags())
    check_records(records, findings)
    return own_shard(records, spec.options.team)
