import pytest

from privateset.models.encoders import images


@pytest.fixture(autouse=True)
def _small_micro_batches(monkeypatch):
    """Every micro-batch is filled up with blanks, and at 16 pixels that would be 490 images for each one encoded."""
    usual_size = images.micro_batch_size_of
    monkeypatch.setattr(images, "micro_batch_size_of", lambda side, device: min(40, usual_size(side, device)))
