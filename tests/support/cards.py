"""Running the code in a model's card."""

import re


def run_card(release, monkeypatch, **given):
    """The names that the model card's code defines."""
    [code] = re.findall(r"```python\n(.*?)```", (release / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    assert "privateset" not in code
    with monkeypatch.context() as patch:
        patch.chdir(release)
        exec(code, given)
    return given
