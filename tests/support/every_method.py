"""The tests of docs/privacy.md that need nothing of a method on images but its command."""

import json
import math
from dataclasses import replace

import pytest
import torch

from privateset.privacy.private_data import PrivateData
from tests.support.data import noiseless
from tests.support.leaks import by_folder_and_manifest, check_marker, check_replay, command


@pytest.mark.usefixtures("brief")
class PrivacyTests:
    """A subclass has a fixture `method`, which gives a command without its data, --eps and --out."""

    @pytest.fixture
    def asked(self, cli, four, tmp_path, source, monkeypatch, method):
        """Run the method. Gives each query, with its event, the records and the noise that its sums got."""
        found, exact, release, clipped_sums = [], [], PrivateData.release, PrivateData._clipped_sums

        def summed(*arguments):
            sums = clipped_sums(*arguments)
            exact[:] = [part.clone() for part in sums]
            return sums

        def watched(private_data, query, phase):
            answers = release(private_data, query, phase)
            if private_data.budget.private:  # The rehearsal is not.
                noise = [answer - part for answer, part in zip(answers, exact, strict=True)]
                found.append((query, private_data.event(phase), private_data._records, noise))
            return answers

        with monkeypatch.context() as patch:
            patch.setattr(PrivateData, "_clipped_sums", summed)
            patch.setattr(PrivateData, "release", watched)
            done = cli(*command(method, four, tmp_path / "release", four))
        assert done.status == 0, done.err
        return found

    @pytest.mark.parametrize("unit", ["", "--unit bed"], ids=["records", "people"])
    def test_other_data_with_the_same_answers_gives_identical_files_and_logs(
        self, cli, tmp_path, monkeypatch, method, unit
    ):
        check_replay(cli, tmp_path, monkeypatch, f"{method} {unit}")

    @by_folder_and_manifest
    def test_a_planted_string_is_in_no_file_of_the_release(self, cli, tmp_path, method, path, unit):
        check_marker(cli, tmp_path, method, path, unit)

    def test_one_more_record_moves_each_sum_by_at_most_its_bound(self, asked):
        last_of_each_phase = {event: (query, records) for query, event, records, _ in asked}
        for query, records in last_of_each_phase.values():
            x = records.x / 255 if records.x.dtype == torch.uint8 else records.x
            before = noiseless(replace(records, x=x[1:], y=records.y[1:]), query)
            for factor in (1, 1e3, 1e30, math.nan):
                after = noiseless(replace(records, x=torch.cat([factor * x[:1], x[1:]])), query)
                for part, a, b in zip(query.parts, before, after, strict=True):
                    assert torch.linalg.vector_norm(b - a, 2 if query.mechanism == "gaussian" else 1) <= part.bound

    def test_the_draws_and_their_size_are_those_of_the_statement(self, cli, tmp_path, source, asked):
        assert cli("verify", tmp_path / "release", "--json").json["epsilon"] == pytest.approx(3)
        stages = json.loads((tmp_path / "release" / "privacy.json").read_text())["stages"]
        stated = [event for stage in stages for event in stage["branches"][0] for _ in range(event["count"])]
        assert source.draws == [query.mechanism for query, *_ in asked for _ in query.parts]
        assert [event["mechanism"] for event in stated] == [query.mechanism for query, *_ in asked]
        standard = torch.cat(
            [
                values.flatten() * math.sqrt(part.share) / (event["noise_multiplier"] * part.bound)
                for event, (query, _, _, noise) in zip(stated, asked, strict=True)
                for part, values in zip(query.parts, noise, strict=True)
                if query.mechanism == "gaussian"
            ]
        )
        assert standard.square().mean().sqrt() == pytest.approx(1, abs=3 / math.sqrt(len(standard)))
