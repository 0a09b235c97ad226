"""The frozen encoders' features of records. Encoding takes most of the time, so no record is encoded twice."""

import hashlib
from collections import defaultdict

import torch
from torch import Tensor

from privateset.models.encoders.images import ImageEncoder
from privateset.models.predictors import ImageHead, Predictor
from privateset.models.text_head import TextHead
from privateset.system.bar import bar

# So many are encoded between two updates of the progress bar.
IMAGES_AT_ONCE = 160
TEXTS_AT_ONCE = 1000


class FeatureCache:
    """Keeps features in memory: of images under any encoder, and of texts under a teacher's. They are private.

    An image's features do not depend on its batch, so images are known by their content, and encoders by their weights.
    """

    def __init__(self, progress: bool) -> None:
        self._progress = progress
        self._rows_by_encoder: dict[tuple[str, int], dict[bytes, Tensor]] = defaultdict(dict)
        self._rows_by_head: dict[TextHead, dict[str, Tensor]] = defaultdict(dict)

    def features(self, encoder: ImageEncoder, images: Tensor) -> Tensor:
        """The features (N, width) of images (N, C, H, W), which are bytes or floats on 0..1."""
        row_by_key = self._rows_by_encoder[encoder.fingerprint, encoder.side]
        keys = [hashlib.sha256(image.tobytes()).digest() for image in images.numpy()]
        new_positions = list({key: position for position, key in enumerate(keys) if key not in row_by_key}.values())
        with bar(
            f"Encoding with {encoder.name}", len(new_positions), self._progress and bool(new_positions)
        ) as progress:
            for start in range(0, len(new_positions), IMAGES_AT_ONCE):
                batch = new_positions[start : start + IMAGES_AT_ONCE]
                rows = encoder.features(images[batch]).contiguous()
                row_by_key.update(zip((keys[position] for position in batch), rows, strict=True))
                progress.update(len(batch))
        return torch.stack([row_by_key[key] for key in keys])

    def converted(self, predictor: Predictor, records: Tensor | list[str]) -> Tensor:
        """What `predictor.convert` gives. A head on image encoders shares their features with the students."""
        if isinstance(predictor, TextHead) and isinstance(records, list):
            return self._text_rows(predictor, records)
        if type(predictor) is not ImageHead or not isinstance(records, Tensor):
            return predictor.convert(records)
        joined = torch.cat([self.features(encoder, records) for encoder in predictor.encoders], dim=1)
        return joined / len(predictor.encoders) ** 0.5

    def _text_rows(self, head: TextHead, texts: list[str]) -> Tensor:
        row_by_text = self._rows_by_head[head]
        new_texts = [text for text in dict.fromkeys(texts) if text not in row_by_text]
        with bar("Encoding for the teacher", len(new_texts), self._progress and bool(new_texts)) as progress:
            for start in range(0, len(new_texts), TEXTS_AT_ONCE):
                batch = new_texts[start : start + TEXTS_AT_ONCE]
                row_by_text.update(zip(batch, head.convert(batch), strict=True))
                progress.update(len(batch))
        return torch.stack([row_by_text[text] for text in texts])
