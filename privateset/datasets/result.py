"""What reading gives: the records, and what the holder's own commands need to know about them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from privateset.datasets.checks.people import Sign
from privateset.datasets.convert.labels import class_key
from privateset.datasets.options import ReadOptions
from privateset.privacy.records import Records
from privateset.system.errors import InputError
from privateset.system.labelling import Labelling
from privateset.system.scratch import room_for


@dataclass(frozen=True, repr=False, eq=False)
class ReadRecords(Records):
    """Records as they were read.

    Attributes:
        options: The options in the end, with the unit that DICOM implies and those that a split carries.
        questions: What must be settled before anything is spent on these records, each with its flag.
        sign: How the data itself names its people, whatever the unit is.
        cells: For `split`, each record's row by column.
        column_flags: The flags that name the columns which a table was read by.
    """

    options: ReadOptions = field(default_factory=ReadOptions)
    questions: Sequence[str] = ()
    sign: Sign | None = None
    cells: Sequence[Mapping[str, str]] = ()
    column_flags: Mapping[str, object] = field(default_factory=dict)

    def select(self, rows: Sequence[int]) -> "ReadRecords":
        """These rows, in this order. Units that lose all their records are left out of the numbering."""
        index = torch.tensor(rows, dtype=torch.int64)
        x = torch.index_select(self.x, 0, index, out=room_for(len(rows), self.x))
        texts = [self.texts[row] for row in rows] if self.texts else ()
        sign = self.sign
        if sign and sign.ids:
            sign = replace(sign, ids=[sign.ids[row] for row in rows])
        selected = replace(self, x=x, y=self.y[index], texts=texts, files=(), sign=sign, cells=())
        if self.owner is None:
            return selected
        units, owner = self.owner[index].unique(return_inverse=True)
        unit_ids = [self.unit_ids[unit] for unit in units.tolist()] if self.unit_ids else ()
        return replace(selected, owner=owner, unit_ids=unit_ids)

    def with_classes(self, classes: tuple[str, ...]) -> "ReadRecords":
        """Under another spelling and order of the same classes. With other classes, the records stay as they are."""
        places = {class_key(name): place for place, name in enumerate(classes)}
        if classes == self.classes or sorted(places) != sorted(map(class_key, self.classes)):
            return self
        new_places = torch.tensor([places[class_key(name)] for name in self.classes])
        y = self.y[:, new_places.argsort()] if self.schema.multi_label else new_places[self.y]
        labelling = Labelling(dict.fromkeys(self.labelling.columns, classes))
        return replace(self, y=y, classes=classes, labelling=labelling)


def refuse_questions(questions: Sequence[str]) -> None:
    if questions:
        raise InputError("Nothing was spent, since the data needs this settled first:\n- " + "\n- ".join(questions))
