"""Markdown inside an HTML page."""

import re

import pytest

from privateset.rendering.pages import markdown_as_html


def test_a_readmes_headings_paragraphs_and_code_become_html():
    html = markdown_as_html("## Loading it\n\nCall `f(x)`.\n\n```python\nif a < b:\n\n    pass\n```\n")
    assert html == (
        "<h3>Loading it</h3>\n"
        "<p>Call <code>f(x)</code>.</p>\n"
        '<pre><code class="language-python">if a &lt; b:\n\n    pass\n</code></pre>\n'
    )


@pytest.mark.parametrize(
    "markdown", ["<script>alert(1)</script>", "A <img src=x.png> b", "![a](x.png)", "[a](x.html)", "<mailto:a>"]
)
def test_raw_html_links_and_images_stay_text(markdown):
    assert re.findall(r"<(\w+)", markdown_as_html(markdown)) == ["p"]
