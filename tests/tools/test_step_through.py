import pytest
from bs4 import BeautifulSoup

from willitfit import MiB, WillItFitError, table
from willitfit.display.step_through import step_through


def test_frames_share_one_scale_and_their_captions_stay_text():
    frames = {"<b>small": {"x": MiB}, "large": {"x": 4 * MiB}, "a table": table([{"a": 1}], measured=False)}
    view = step_through(frames, measured=False)
    page = BeautifulSoup(view.html(), "html.parser")
    assert [float(bar["style"].split("width:")[1].split("%")[0]) for bar in page.select(".wif-bar i")] == [
        25,
        100,
    ]
    assert [radio.has_attr("checked") for radio in page.select("input")] == [True, False, False]
    assert page.select_one(".wif-frame .wif-note").get_text() == "1. <b>small"
    assert "2. large" in str(view)


def test_no_frames_are_refused():
    with pytest.raises(WillItFitError, match="at least one frame"):
        step_through({})
