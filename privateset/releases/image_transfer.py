"""The transfer set of a release of images."""

from privateset.releases.teacher import Teacher
from privateset.releases.transfer_set import TransferRequest, TransferSet


def image_transfer_set(teacher: Teacher, request: TransferRequest) -> TransferSet:
    """Images for a student to learn the teacher from, with the teacher's logits."""
    x = teacher.coreset.x
    return TransferSet(teacher.logits(x), x=x)
