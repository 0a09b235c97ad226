"""Running the code in a release's README."""

import re


def first_blocks(release, monkeypatch, count):
    """The names that the README's first blocks of code define, when they are run in order in its folder."""
    monkeypatch.chdir(release)
    blocks = re.findall(r"```python\n(.*?)```", (release / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    names = {}
    exec("\n".join(blocks[:count]), names)
    return names


def run_readme(release, monkeypatch):
    return first_blocks(release, monkeypatch, None)
