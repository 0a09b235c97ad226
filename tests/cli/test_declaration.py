"""The flags as data, and the parser and the settings files that are made from them."""

import inspect
from dataclasses import dataclass
from typing import get_args, get_type_hints

import pytest

import privateset
from privateset.cli.declaration import flags_of
from privateset.cli.flags import Parser
from privateset.cli.interface import declared_commands
from privateset.cli.main import build_parser, main
from privateset.cli.settings import with_settings
from privateset.system.options import Options, whole
from privateset.system.reading_flags import PEOPLE, READING

COMMANDS = declared_commands()
# The flag that no keyword stands for: `histogram` counts by class.
OF_THE_COMMAND_ALONE = {"count": {"by_class"}}


def flags_by_name(command):
    return {flag.name: flag for flag in COMMANDS[command].flags}


def keywords_of(call):
    names = set()
    for name, parameter in inspect.signature(call).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            [typed_keywords] = get_args(get_type_hints(call)[name])
            names |= set(typed_keywords.__annotations__)
        else:
            names.add(name)
    return names


@pytest.fixture
def parse(tmp_path):
    """Parse a command line with a settings file that has the given text."""

    def run(arguments, settings):
        (tmp_path / "flags.toml").write_text(settings, encoding="utf-8")
        typed = [*arguments.split(), "--settings", str(tmp_path / "flags.toml")]
        return build_parser(COMMANDS.values()).parse(with_settings(COMMANDS, typed))

    return run


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_is_a_call_with_its_flags_as_keywords(command):
    flags = flags_by_name(command).keys() - {"json", "settings"}
    assert flags - keywords_of(getattr(privateset, command)) == OF_THE_COMMAND_ALONE.get(command, set())


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_every_declared_flag_with_its_group(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    shown = "".join(capsys.readouterr().out.split())
    for flag in COMMANDS[command].flags:
        assert flag.help
        for text in (flag.spelling, flag.description, flag.group or ""):
            assert "".join(text.split()) in shown


@pytest.mark.parametrize(
    "command",
    ["inspect", "split", "distill", "generate", "publish", "continual", "evaluate", "report", "count", "audit"],
)
def test_every_command_that_reads_records_takes_every_reading_flag(command):
    assert flags_by_name(command).keys() >= {*READING, *PEOPLE}


def test_a_flag_has_the_group_default_and_choices_of_its_option():
    prior = flags_by_name("distill")["prior"]
    assert prior.group == "the method"
    assert prior.default == "pixels"
    assert tuple(prior.choices) == ("pixels", "generator")
    assert "saves 1% of ε" in flags_by_name("distill")["records"].help

    # The default of this one depends on the method, so the call fills it in.
    temperature = flags_by_name("generate")["temperature"]
    assert temperature.default is None
    assert temperature.help.endswith("(default: 0.7 for keywords, 0.9 for finetune, 1.0 for evolve)")


def test_a_new_option_is_a_flag_with_no_further_declaration():
    @dataclass(frozen=True)
    class Invented(Options):
        header_row: int = whole("the row with the names", 1)
        only_in_python: bool = True

    parser = Parser()
    parser.add_flags(flags_of(Invented))
    assert vars(parser.parse([])) == {"header_row": 1}
    assert vars(parser.parse(["--header-row", "-3"])) == {"header_row": -3}


def test_each_kind_of_flag_can_come_from_settings(parse):
    settings = """
        eps = 2
        batch_size = 7
        range = [-1, 1]
        resume = true
        overwrite = false
        text-column = ["title, short", "body"]
        classes = { topic = ["a", "b"], mood = "good,bad" }
    """
    args = parse("distill data --out here --eps 3", settings)
    assert args.eps == 3
    assert args.batch_size == 7
    assert args.range == (-1, 1)
    assert args.resume is True
    assert args.overwrite is False
    assert args.text_column == ["title, short", "body"]
    assert args.classes == ["topic=a,b", "mood=good,bad"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("data = 'elsewhere'", "key data, which no command takes"),
        ("settings = 'other.toml'", "key settings, which"),
        ("help = true", "key help, which"),
        ("labels = ['a,b', 'c']", "A name under labels in --settings has a comma"),
        ("labels = []", "must be text, a number or a list"),
        ('ledger = "a\\tb"', "holds a control character"),
        ("prior = 'words'", "invalid choice"),
    ],
)
def test_settings_that_are_no_flag_or_no_value_of_one_are_refused(parse, settings, words):
    with pytest.raises(privateset.InputError, match=words):
        parse("distill data --out here --eps 3", settings)
