"""From a release to its transfer set, which is a release under the same statement. It spends nothing."""

import torch

from privateset.models.label_tasks import MultiLabel, SingleLabel
from privateset.releases.coreset import Coreset
from privateset.releases.history import remade
from privateset.releases.image_transfer import image_transfer_set
from privateset.releases.sites import image_settings_of
from privateset.releases.teacher import Teacher
from privateset.releases.text_transfer import text_transfer_set
from privateset.releases.transfer_set import TransferRequest
from privateset.system.errors import InputError


def expanded(teacher: Teacher, request: TransferRequest) -> Coreset:
    """The transfer set of the teacher's release. It keeps that teacher and the release's statistics."""
    source = teacher.coreset
    if source.spec.is_transfer_set:
        raise InputError("The release is a transfer set already. Expand the release that it was made from.")
    make = text_transfer_set if source.spec.is_text else image_transfer_set
    transfer = make(teacher, request)

    task = MultiLabel() if source.multi_label else SingleLabel()
    y = task.predictions(transfer.logits).long()
    x = torch.zeros(len(y), 0, 0) if transfer.x is None else transfer.x
    recipe = remade(source.recipe)
    if source.spec.settings.tasks:  # The teacher's encoders are those of every task.
        recipe["settings"] = {**image_settings_of(recipe["settings"]), **recipe["settings"]}
    recipe["transfer"] = {**transfer.settings, "samples": len(y), "seed": request.seed}
    recipe["training"] = {"advice": "regression on the teacher's logits: README.md has the code"}

    coreset = Coreset(x, y, source.classes, source.statement, recipe, transfer.texts)
    coreset.logits = transfer.logits.float()
    coreset.teacher_weights = teacher.weights
    coreset.statistics = source.statistics
    return coreset
