"""The keywords that a type checker is shown are those that the public functions take."""

from typing import get_args, get_type_hints

import pytest

import privateset
from privateset.system import method_options, options, reading_flags, run_options

DECLARED = [*vars(method_options).values(), run_options.RunOptions]
KINDS = [kind for kind in DECLARED if isinstance(kind, type) and issubclass(kind, options.Options)]
ALL = {name for kind in KINDS for name in kind.names()}


def typed(function):
    [keywords] = get_args(get_type_hints(function)["options"])
    return set(keywords.__annotations__)


@pytest.mark.parametrize(
    ("name", "needed"),
    [("distill", {}), ("publish", {}), ("generate", {"method": "merf"}), ("continual", {"test": "unread"})],
)
def test_a_job_is_typed_with_exactly_the_options_that_it_takes(name, needed):
    function = getattr(privateset, name)

    def takes(keyword):
        with pytest.raises((TypeError, privateset.InputError), match=r"unexpected keyword|--eps") as refusal:
            function("unread", eps=-1, **needed, **{keyword: None})
        return refusal.type is not TypeError

    assert set(filter(takes, ALL | typed(function))) == typed(function)


@pytest.mark.parametrize("name", ["count", "histogram"])
def test_a_count_is_typed_with_the_options_for_the_unit_reading_and_the_ledger(name):
    assert typed(getattr(privateset, name)) == {*reading_flags.UNITS, *reading_flags.READING, *run_options.LEDGER}
