"""Reading a table of texts."""

from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.options import ReadOptions
from privateset.datasets.records.collectors import Collector, TextCollector
from privateset.datasets.records.units import Origin
from privateset.datasets.spec import TextTable
from privateset.datasets.tables.table import placed_rows

# What a spreadsheet calls a row that sums up the others. Its number would pass for a measurement.
_SUMMARY_NAMES = ("total", "totals", "grand total", "subtotal", "sum", "average", "mean")


def read_text_table(table: TextTable, options: ReadOptions, findings: Findings) -> Collector:
    collector = TextCollector(options, findings, table.label_names)
    for place, row in placed_rows(table.files, table.roles, options, findings):
        text = row.text
        if table.roles.text_is_optional and not text:
            text = place  # In a count, a row with no text is a copy of no other.
        with findings.record(place):
            if options.bins and text.strip(" :").casefold() in _SUMMARY_NAMES:
                raise BadRecordError("The row seems to sum up the others. Delete it.")
            collector.add(text, row.labels_for(options), row.unit, place, Origin(dict(row.others)))
    return collector
