"""The READMEs' templates, in every combination. The tests of the methods run their code on real releases."""

import builtins
import symtable
from itertools import product

import pytest
from markdown_it import MarkdownIt

import privateset
from privateset.models import views
from privateset.models.encoders.pooling import POOLINGS
from privateset.rendering import readme
from tests.support.data import FIXTURES

BOTH = (False, True)
MARKDOWN = MarkdownIt("commonmark")


def assert_code_compiles_and_defines_its_names(markdown, supplied_by_reader=()):
    blocks = [token.content for token in MARKDOWN.parse(markdown) if token.type == "fence"]
    assert blocks
    for block in blocks:
        compile(block, "README.md", "exec")

    module = symtable.symtable("\n".join(blocks), "README.md", "exec")
    defined = {symbol.get_name() for symbol in module.get_symbols() if symbol.is_assigned() or symbol.is_imported()}
    assert global_names_used(module) - defined - set(dir(builtins)) == set(supplied_by_reader)


def global_names_used(scope):
    names = {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    for inner in scope.get_children():
        names |= global_names_used(inner)
    return names


@pytest.mark.parametrize(
    ("encoder_side", "multi_label", "teacher", "is_transfer_set"), list(product((None, 112), BOTH, BOTH, BOTH))
)
def test_the_code_for_images_compiles(encoder_side, multi_label, teacher, is_transfer_set):
    facts = readme.ImageFacts(3, 16, 16, encoder_side, multi_label, True, teacher, is_transfer_set)
    markdown = readme.image_instructions(facts, readme.TransferCode(vars(views), 2000, 100, 0.3, 10.0))
    assert_code_compiles_and_defines_its_names(markdown)
    assert ("binary_cross_entropy" in markdown) == multi_label


@pytest.mark.parametrize(("preset", "has_labels"), list(product((None, "fast", "paper"), BOTH)))
def test_the_code_for_text_compiles_with_every_pooling(preset, has_labels):
    for pooling in POOLINGS.values():
        markdown = readme.text_instructions(
            preset=preset, pooling_code=pooling.source, has_statistics=True, has_labels=has_labels
        )
        assert_code_compiles_and_defines_its_names(markdown)


@pytest.mark.parametrize(("kind", "multi_label"), list(product(readme.ModelKind, BOTH)))
def test_the_code_on_a_model_card_compiles(kind, multi_label):
    supplied_by_reader = ["build"] if kind is readme.ModelKind.CUSTOM_NETWORK else []
    for layers in ("nn.Flatten()", "Residual(nn.ReLU(), nn.Identity())"):
        code = readme.ModelCode(layers, "hidden.mean(1)", feature_length=10, grey=0.5, max_scattering_side=64)
        markdown = readme.model_instructions(kind, [1, 8, 8], multi_label, code)
        assert_code_compiles_and_defines_its_names(markdown, supplied_by_reader)


@pytest.mark.parametrize("is_text", BOTH)
def test_the_code_on_a_dataset_card_compiles(is_text):
    markdown = readme.dataset_card("# A title\n", "data/train.parquet", is_text)
    assert_code_compiles_and_defines_its_names(markdown)
    assert ("not for diagnosis" in markdown) != is_text


def test_a_stored_release_that_is_saved_again_opens_with_the_same_words(tmp_path):
    """The rest is not compared, since the instructions now tell of the PNG files, which format 2 lacked."""
    privateset.load(FIXTURES / "release-2").save(tmp_path / "again")
    opening, _ = (FIXTURES / "release-2" / "README.md").read_text(encoding="utf-8").split("## Loading it")
    assert opening in (tmp_path / "again" / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "text", ["<b>bold</b> &amp; *more*", "[a](b) ![c](d) `e` \\", "_x_ a_b __y__", "a\n## The guarantee", "{{ 7 * 7 }}"]
)
def test_a_users_text_is_read_back_from_the_markdown_as_plain_text(text):
    notices = readme.Notices(provenance=[("owner", text)], warnings=[], guarantee="None.")
    tokens = MARKDOWN.parse(readme.samples_opening("Two images", 2, notices))
    [line] = [token for token in tokens if token.content.startswith("Owner")]
    assert {child.type for child in line.children} == {"text"}
    assert "".join(child.content for child in line.children) == f"Owner: {' '.join(text.split())}"
