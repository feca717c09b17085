"""Tables, bars and plots: labelled, described, safe with any text, and the same figures in both forms."""

import inspect
import re
from pathlib import Path

import matplotlib
import pytest

import willitfit
from willitfit import COLORS, INK, GiB, MiB, WillItFitError, bars, device_label, figure, table
from willitfit.display.panel import View

NASTY = '<img src=x onerror="alert(1)">'


@pytest.fixture
def shown(monkeypatch):
    views = []
    monkeypatch.setattr(View, "show", lambda view: views.append(view))
    return views


def test_a_table_formats_sizes_and_aligns_numbers():
    view = table([{"name": "a", "peak_bytes": 3 * MiB, "rows": 12345}, {"name": "bb", "fits": False}])
    assert str(view).splitlines() == [
        "name      peak    rows  fits",
        "a     3.00 MiB  12,345",
        "bb                      no",
        f"(Measured on a {device_label()})",
    ]


def test_bars_share_one_scale_and_describe_themselves():
    html = bars({"a": {"gradients": GiB, "parameters": GiB}, "b": 3 * GiB}, limit_bytes=4 * GiB).html()
    assert re.findall(r'<i style="width:([\d.]+)%', html) == ["25.000", "25.000", "75.000"]
    assert COLORS["gradients"] in html and device_label() in html
    assert 'aria-label="Bar chart. a: 2.00 GiB (parameters 1.00 GiB, gradients 1.00 GiB)' in html


def test_arithmetic_is_not_labelled_as_a_measurement():
    assert device_label() not in bars({"a": 1}, measured=False).html() + str(table({"a": 1}, measured=False))
    assert str(table({"a": 1}, measured="Trained on the CPU")).endswith("(Trained on the CPU)")


def test_text_stays_text(shown):
    with figure(NASTY, title=NASTY, xlabel=NASTY) as axes:
        axes.plot([1, 2], label=NASTY)
    shown += [
        table([{NASTY: NASTY}], title=NASTY),
        bars({NASTY: {NASTY: 1}}, limit_bytes=1, limit_label=NASTY),
    ]
    assert not any("<img" in view.html() for view in shown)


def test_a_plot_follows_the_page_and_leaves_no_trace(shown, tmp_path):
    before = matplotlib.rcParams["axes.grid"]
    with figure("A rising line.", ybytes=True, panels=2, save=tmp_path / "plot.png") as (left, _):
        left.plot([0, 4 * GiB], color=INK)
    html = shown[0].html()
    assert 'aria-label="A rising line."' in html and "4 GiB" in html and html.count("<svg") == 2
    assert "currentColor" in html and INK not in html and "#ffffff" not in html
    ids = re.findall(r'\bid="([^"]+)"', html)
    assert len(ids) == len(set(ids)) and set(re.findall(r"url\(#([^)]+)", html)) <= set(ids)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert matplotlib.rcParams["axes.grid"] == before


@pytest.mark.parametrize(
    "call",
    [
        lambda: bars([1, 2]),
        lambda: bars({"a": -1}),
        lambda: bars({"a": float("nan")}),
        lambda: table([(1, 2)]),
        lambda: figure(" ").__enter__(),
    ],
)
def test_bad_input_is_refused(call):
    with pytest.raises(WillItFitError):
        call()


def test_the_reference_lists_every_public_name():
    page = (Path(__file__).parents[2] / "book" / "reference.md").read_text()
    assert set(re.findall(r"^\.\. auto\w+:: willitfit\.(\w+)$", page, re.M)) == {
        name for name in willitfit.__all__ if callable(getattr(willitfit, name))
    }
    for name in willitfit.__all__:
        value = getattr(willitfit, name)
        assert not inspect.ismodule(value)
        assert value.__doc__ if callable(value) else f"`{name}`" in page
