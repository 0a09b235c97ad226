import io

import numpy as np
import pytest
import torch
from PIL import Image

from privateset.rendering.pictures import draw_preview

RED = (255, 0, 0)
BLUE = (0, 0, 255)


def preview(x, y, classes):
    png = io.BytesIO()
    draw_preview(x, torch.eye(len(classes), dtype=torch.bool)[y], classes, "ε = 1", png)
    return Image.open(png)


def test_each_class_has_a_row_of_its_own_images_beside_its_name():
    x = torch.tensor([BLUE, RED, BLUE]).view(3, 3, 1, 1).expand(-1, -1, 29, 29) / 255
    image = preview(x, [1, 0, 1], ["$5 and $10", ""])
    pixels = np.array(image)
    red_rows, red_columns = (pixels == RED).all(2).nonzero()
    blue_rows, _ = (pixels == BLUE).all(2).nonzero()
    assert len(red_rows) == 58 * 58
    assert len(blue_rows) == 2 * 58 * 58
    assert red_rows.max() < blue_rows.min()
    names = pixels[:, : red_columns.min()]
    assert names[red_rows.min() : red_rows.max()].min() < 100
    assert names[blue_rows.min() :].min() == 255
    assert image.text == {"Title": "ε = 1"}


@pytest.mark.parametrize("shape", [(1, 8, 8), (1, 256, 8)])
def test_a_preview_of_many_classes_is_shrunk(shape):
    image = preview(torch.zeros(300, *shape), torch.arange(300), [""] * 300)
    assert 16_000 <= image.height < 16_100
