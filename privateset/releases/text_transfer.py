"""The transfer set of a release of text."""

from privateset.releases.teacher import Teacher
from privateset.releases.transfer_set import TransferRequest, TransferSet


def text_transfer_set(teacher: Teacher, request: TransferRequest) -> TransferSet:
    """Texts for a student to learn the teacher from, with the teacher's logits."""
    texts = teacher.coreset.texts or []
    return TransferSet(teacher.logits(texts), texts=texts)
