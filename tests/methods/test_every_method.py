"""The tests of docs/privacy.md that need nothing of a method on images but its command."""

from pkgutil import resolve_name

import pytest

from privateset.system.labelling import Modality
from privateset.system.method_options import GENERATORS
from tests.support.every_method import PrivacyTests

# A method of `generate` is here by being in GENERATORS. Any other takes one line, with a command that is soon done.
COMMANDS = {
    name: f"generate --method {name} --samples 9"
    for name, (home, _) in GENERATORS.items()
    if resolve_name(home).modality == Modality.IMAGE
}


class TestEveryMethod(PrivacyTests):
    @pytest.fixture(params=COMMANDS)
    def method(self, request):
        return COMMANDS[request.param]
