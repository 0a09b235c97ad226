"""HTML pages from plain data. Every value is escaped, and every picture is inside the page."""

import base64
import io
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING

from jinja2 import Environment, PackageLoader, StrictUndefined
from markdown_it import MarkdownIt
from markupsafe import Markup
from PIL import Image

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import Tensor

# Larger images are shrunk to this side, which keeps a page small.
_MAX_IMAGE_SIDE = 160
_PLOT_DPI = 160


def _data_url(png: io.BytesIO) -> str:
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


def _image_url(x: "Tensor") -> str:
    """A data URL for one image (C, H, W), given as bytes or on 0..1."""
    if x.is_floating_point():
        x = (x.clamp(0, 1) * 255).round().byte()
    image = Image.fromarray(x.permute(1, 2, 0).squeeze(2).numpy())
    image.thumbnail((_MAX_IMAGE_SIDE, _MAX_IMAGE_SIDE))
    png = io.BytesIO()
    image.save(png, "PNG")
    return _data_url(png)


def _plot_url(figure: "Figure") -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=_PLOT_DPI, metadata={"Software": None})
    return _data_url(png)


def _breakable(name: str) -> Markup:
    """A name that a narrow column may break after its underscores, and so need not break inside a word."""
    return Markup("_<wbr>").join(name.split("_"))


def markdown_as_html(markdown: str) -> Markup:
    """Convert part of a README, to stand under one of a page's own `h2` headings.

    Raw HTML, links and images stay text, so the result runs nothing and fetches nothing.
    """
    parser = MarkdownIt("commonmark", {"html": False}).disable(["link", "autolink", "image", "reference"])
    tokens = parser.parse(markdown)
    for token in tokens:
        if token.type in ("heading_open", "heading_close"):
            token.tag = "h3"
    return Markup(parser.renderer.render(tokens, parser.options, {}))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("privateset.rendering"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["picture"] = _image_url
    environment.filters["plot"] = _plot_url
    environment.filters["markdown"] = markdown_as_html
    environment.filters["breakable"] = _breakable
    environment.filters["count"] = "{:,}".format
    environment.filters["short"] = "{:.4g}".format
    environment.filters["share"] = "{:.1%}".format
    return environment


def render(template: str, values: Mapping[str, object]) -> str:
    """Fill in one of the HTML templates."""
    return _environment().get_template(template).render(values)
