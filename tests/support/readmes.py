"""Running the code in a text release's README."""

import re


def run_readme(release, monkeypatch):
    monkeypatch.chdir(release)
    exec("\n".join(re.findall(r"```python\n(.*?)```", (release / "README.md").read_text(), re.DOTALL)), found := {})
    return found
