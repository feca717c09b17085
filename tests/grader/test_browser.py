"""The feedback, the class report and the marking page, opened as files in a real browser."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)  # the default is too short for a busy machine


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")  # else Playwright's own
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def again(quick_grade, write, done, right, worse):
    long = done(size="def size(n): return SUSPECT", why=f"<img src=x onerror=alert(1)> {'x' * 300}")
    folder = write({"ada/x.ipynb": right, "bo/x.ipynb": worse, "cy/x.ipynb": long.data, "di/x.ipynb": b""})
    quick_grade(folder, "--book-url", "https://example.invalid/gpu/")
    return lambda: quick_grade(folder)


@pytest.fixture
def visit(browser, again, tmp_path):
    contexts, errors = [], []

    def open_page(name, **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.goto((tmp_path / "out" / name).as_uri())
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert errors == []


def test_the_report_sorts_filters_and_leads_to_feedback(visit):
    page = visit("report.html")
    names = page.locator("#class tbody tr:visible td:first-child a")
    expect(names).to_have_text(["ada", "bo", "cy", "di"])
    page.get_by_role("button", name="Score").click()
    expect(names).to_have_text(["bo", "ada", "cy", "di"])
    page.get_by_label("Status").select_option("needs_review")
    expect(names).to_have_text(["cy", "di"])
    expect(page.locator(".card", has_text="What to do")).to_have_count(2)
    page.locator(".rates").get_by_role("link", name="size").click()
    expect(names).to_have_text(["bo"])

    names.click()
    failed, passed = page.locator("#size"), page.locator("#scratch")
    expect(failed.get_by_text("return count")).to_be_visible()
    expect(failed.get_by_role("link", name="chapter 3, Mini-batching")).to_have_attribute(
        "href", "https://example.invalid/gpu/book/mini-batching.html#the-peak-is-a-straight-line"
    )
    assert passed.bounding_box()["height"] < 40


@pytest.mark.parametrize(("locale", "saved"), [("en-US", ",1.5,'=Good"), ("de-DE", ";1,5;'=Good")])
def test_a_class_is_marked_from_the_keyboard(visit, again, tmp_path, locale, saved):
    page = visit("marking/why.html", locale=locale)
    expect(page.locator(".score").first).to_be_focused()
    page.keyboard.type("1,5")
    page.keyboard.press("Tab")
    page.keyboard.type("=Good\n9\n")
    page.keyboard.press("Control+s")
    expect(page.get_by_role("status")).to_contain_text("Not saved")
    page.keyboard.type("3\n")
    page.on("dialog", lambda dialog: dialog.accept())
    page.reload()
    expect(page.locator("#progress")).to_have_text("2 of 3 marked")
    with page.expect_download() as download:
        page.keyboard.press("Control+s")
    download.value.save_as(path := tmp_path / "out" / download.value.suggested_filename)
    assert saved in path.read_text()
    assert [row["score"] for row in again().values()] == ["8.5", "9", "", ""]


def test_every_page_fits_a_phone_and_has_a_dark_mode(visit, tmp_path):
    page = visit("report.html", viewport={"width": 360, "height": 740}, color_scheme="dark")
    for name in ("report.html", "marking/why.html", "feedback/bo/tiny/tiny.html", "students/cy.html"):
        page.goto((tmp_path / "out" / name).as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, name
        colours = page.evaluate(
            "['backgroundColor', 'color'].map((key) => getComputedStyle(document.body)[key])"
        )
        background, text = (int(colour[4:].partition(",")[0]) for colour in colours)
        assert background < 50 and text > 200, name
