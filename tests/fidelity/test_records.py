"""Reading a calibration file, and judging a pair of figures."""

import json

import pytest

from willitfit.calibration.comparison import Comparison, Pair
from willitfit.calibration.recorded import matching_card
from willitfit.calibration.recording import default_path
from willitfit.calibration.records import Machine, Record, Result, load_record
from willitfit.calibration.tables import differences
from willitfit.errors import WillItFitError
from willitfit.units import GiB, MiB


def machine(**changes):
    facts = {"device": "virtual Tesla T4", "virtual": True, "major": 7, "minor": 5, "sm_count": 40}
    facts |= {"total_bytes": 15 * GiB, "used_bytes": 100 * MiB}
    facts |= {"torch": "2.11.0+cu128", "cuda": "12.8", "cudnn": "91900", "python": "3.13.1"}
    return Machine(**facts | changes)


RECORD = Record("2026-01-02", machine(), [Result("case", "a", "", "00", {"peak": 512}, {"ran": True})])


@pytest.fixture
def path(tmp_path):
    RECORD.save(tmp_path / "record.json")
    return tmp_path / "record.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_record_survives_an_editor(path, encoding):
    text = json.dumps(json.loads(path.read_text()) | {"remark": "é"}, sort_keys=True, indent=4)
    path.write_text(text.replace("512", "512.0"), encoding=encoding, newline="\r\n")
    assert load_record(path) == RECORD


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version": 1', '"version": 2', "has version 2"),
        ("willitfit-calibration", "willitfit-run", "is not a file that"),
        ('"peak": 512', '"peak": "512"', r"results\[0\].figures_bytes.peak should be a whole number"),
        ('"peak": 512', '"peak": true', "should be a whole number"),
        ('"peak": 512', '"peak": NaN', "should be a whole number"),
        ('"peak": 512', '"peak": 1e300', "should be a whole number"),
        ('"sm_count"', '"sms"', "machine.sm_count is missing"),
        ('"unfinished": {}\n}', "", "was cut short"),
        ('"virtual": true', '"virtual": false', "was edited"),
        ('"virtual Tesla T4",\n  "virtual": true', '"real Tesla T4",\n  "virtual": false', "was edited"),
    ],
)
def test_a_damaged_record_is_refused_with_the_reason(path, old, new, words):
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(WillItFitError, match=words):
        load_record(path)


@pytest.mark.parametrize(
    "content",
    [b"", b"[]", b"\xff\x00\x80", b"[" * 100_000, b" " * (17 * MiB)],
    ids=lambda content: len(content),
)
def test_other_files_are_refused(path, content):
    path.write_bytes(content)
    with pytest.raises(WillItFitError, match="record.json"):
        load_record(path)


@pytest.mark.parametrize(
    ("pair", "exact", "close"),
    [
        (Pair("", "", 10 * MiB, 11 * MiB), False, False),
        (Pair("", "", 10 * MiB, 11 * MiB, rounding_bytes=MiB), True, True),
        (Pair("", "", 10 * MiB, 11 * MiB + 1, rounding_bytes=MiB), False, False),
        (Pair("", "", 100 * GiB, 99 * GiB), False, True),
        (Pair("", "", 100 * GiB, 99 * GiB - 1), False, False),
        (Pair("", "", 512, 0), False, False),
        (Pair("", "", 512, 0, rounding_bytes=MiB), False, False),
        (Pair("", "", 0, 0), True, True),
        (Pair("", "", True, False, rounding_bytes=1), False, False),
        (Pair("", "", 0, None), False, False),
        (Pair("", "", False, None), False, False),
    ],
)
def test_what_counts_as_close(pair, exact, close):
    assert (pair.exact, pair.close, Comparison([pair]).agrees) == (exact, close, close)


def test_convolutions_excuse_no_difference():
    comparison = Comparison()
    real, virtual = (Result("case", "a", "", "", {"peak": size}, {}, True) for size in (10 * GiB, 9 * GiB))
    comparison.add(real, virtual)
    assert not comparison.agrees


def test_a_record_names_its_releases():
    assert machine().releases == ("2.11", "9.19")
    assert machine(cudnn="90800").releases == ("2.11", "9.8")
    assert machine(cudnn="None").releases == ("2.11", "")


def test_nothing_compared_is_no_agreement():
    assert not Comparison().agrees


def test_a_file_s_text_stays_in_its_cell():
    table = differences([Pair("a|b\n\x1b[2J", "peak", 1, 2)], "Real")
    assert len(table.splitlines()) == 3 and "a\\|b" in table and "\x1b" not in table


def test_any_recorded_card_has_a_match():
    card = matching_card(machine(device="real RTX 3090", major=8, minor=6, sm_count=82, used_bytes=3 * GiB))
    assert (card.name, card.minor, card.total_bytes, card.context_bytes) == ("RTX 3090", 6, 15 * GiB, 3 * GiB)
    with pytest.raises(WillItFitError, match="cannot have"):
        matching_card(machine(total_bytes=2**60))


def test_only_a_real_card_s_record_lands_in_calibrations_and_never_on_another(tmp_path):
    real = machine(device="real Tesla T4", virtual=False)
    first = default_path(tmp_path, real)
    assert first == tmp_path / "calibrations" / "tesla-t4-torch-2.11.0-cu128.json"
    first.parent.mkdir()
    first.touch()
    assert default_path(tmp_path, real).name == "tesla-t4-torch-2.11.0-cu128-2.json"
    assert str(default_path(tmp_path, machine())) == "virtual-tesla-t4-torch-2.11.0-cu128.json"
