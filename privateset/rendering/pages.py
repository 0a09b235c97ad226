"""HTML from plain data. Every value is escaped, and every picture is inside the page."""

import base64
import io
from collections.abc import Iterator
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

_MAX_SIDE = 160


def _address(png: io.BytesIO) -> str:
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


def picture(x: Any) -> str:
    """From a tensor (C, H, W), of bytes or on 0..1."""
    pixels = (x.clamp(0, 1) * 255).round().byte() if x.is_floating_point() else x
    image = Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy())
    image.thumbnail((_MAX_SIDE, _MAX_SIDE))
    image.save(png := io.BytesIO(), "PNG")
    return _address(png)


def plot(figure: Any) -> str:
    figure.savefig(png := io.BytesIO(), format="png", dpi=160, metadata={"Software": None})
    return _address(png)


def blocks(markdown: str) -> Iterator[tuple[str, str]]:
    """Our own Markdown, as (heading, code or paragraph, its text)."""
    for index, part in enumerate(markdown.split("```")):
        if index % 2:
            yield "code", part.partition("\n")[2].rstrip()
            continue
        for text in filter(str.strip, part.split("\n\n")):
            yield ("heading", text.strip("# \n")) if text.lstrip().startswith("#") else ("paragraph", text.strip())


@cache
def _environment() -> Environment:
    found = Environment(
        loader=PackageLoader("privateset.rendering"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    found.filters |= {"picture": picture, "plot": plot, "blocks": blocks}
    found.filters |= {"count": "{:,}".format, "short": "{:.4g}".format, "share": "{:.1%}".format}
    return found


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)
