"""The built site in a real browser."""

import json
import re

import pytest
from playwright.sync_api import expect

PHONE = {"width": 360, "height": 740}

UNLABELLED = """() => [...document.querySelectorAll('article img, article svg, article [role=img]')]
    .filter(picture => !picture.closest('button, [aria-hidden=true]'))
    .filter(picture => !picture.alt && !picture.closest('[role=img][aria-label]:not([aria-label=""])'))
    .map(picture => picture.outerHTML.slice(0, 100))"""

# The theme clips what sticks out, so look for that too: wide things must scroll by themselves.
CUT_OFF = """() => {
    const scrolls = node => node.matches('article *')
        && (['auto', 'scroll'].includes(getComputedStyle(node).overflowX) || scrolls(node.parentElement));
    return [...document.querySelectorAll('article :not(svg *)')]
        .filter(node => node.getBoundingClientRect().right > innerWidth + 1 && !scrolls(node.parentElement))
        .map(node => node.outerHTML.slice(0, 100));
}"""

# Text whose WCAG contrast with what lies behind it is under 3.
FAINT = """() => {
    const canvas = new OffscreenCanvas(1, 1).getContext('2d', {willReadFrequently: true});
    const luminance = layers => {
        for (const colour of layers) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(value => (value / 255) ** 2.2);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = node =>
        node ? [...behind(node.parentElement), getComputedStyle(node).backgroundColor] : ['#fff'];
    return [...document.querySelectorAll('article :not(style, .headerlink, .copybtn *)')].filter(node => {
        if (![...node.childNodes].some(child => child.nodeType == 3 && child.data.trim())) return false;
        const style = getComputedStyle(node), ground = behind(node);
        const ink = node.closest('svg') ? style.fill : style.color;
        const ratio = luminance([...ground, ink]) / luminance(ground);
        return node.checkVisibility() && Math.max(ratio, 1 / ratio) < 3;
    }).map(node => node.outerHTML.slice(0, 100));
}"""

# Text in a drawing that leaves the drawing, or covers other text.
CROWDED = """() => [...document.querySelectorAll('svg.drawn')].flatMap(svg => {
    const frame = svg.getBoundingClientRect(), texts = [...svg.querySelectorAll('text')];
    const boxes = texts.map(text => text.getBoundingClientRect());
    const shared = (a, b, low, high) => Math.min(a[high], b[high]) - Math.max(a[low], b[low]);
    return texts.filter((text, i) => shared(boxes[i], frame, 'left', 'right') < boxes[i].width - 1
        || shared(boxes[i], frame, 'top', 'bottom') < boxes[i].height - 2
        || boxes.some((other, j) => j < i && shared(boxes[i], other, 'left', 'right') > 1
            && shared(boxes[i], other, 'top', 'bottom') > 3)
    ).map(text => text.textContent);
})"""


def test_page_is_legible_everywhere(tab, page_name):
    tab.emulate_media(color_scheme="dark")
    tab.set_viewport_size(PHONE)
    tab.goto(f"book/{page_name}.html")
    expect(tab.locator("article h1")).to_have_count(1)
    assert tab.evaluate("document.documentElement.dataset.theme") == "dark"
    assert tab.locator("details.answer[open]").count() == 0
    tab.evaluate("document.querySelectorAll('article details').forEach(fold => fold.open = true)")
    assert tab.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    assert tab.evaluate(CUT_OFF) == []
    assert tab.evaluate(UNLABELLED) == []
    assert tab.evaluate(FAINT) == []
    assert tab.evaluate(CROWDED) == []


@pytest.mark.parametrize(
    ("check", "fault"),
    [
        (UNLABELLED, "<svg></svg>"),
        (CUT_OFF, '<div style="width: 2000px">wide</div>'),
        (FAINT, '<p style="color: #ddd">faint</p>'),
        (CROWDED, '<svg class="drawn"><text y="20">over</text><text y="22">under</text></svg>'),
    ],
    ids=["unlabelled", "cut off", "faint", "crowded"],
)
def test_the_checks_see_a_planted_fault(tab, check, fault):
    tab.goto("book/help.html")
    assert tab.evaluate(check) == []
    tab.evaluate("fault => document.querySelector('article').insertAdjacentHTML('beforeend', fault)", fault)
    assert len(tab.evaluate(check)) == 1


def test_the_root_leads_to_the_landing_page(tab):
    tab.goto("")
    expect(tab.locator("article h1")).to_contain_text("Will It Fit?")


def test_the_root_names_an_icon_so_that_no_browser_guesses_one(site):
    (icon,) = re.findall(r'rel="icon" href="([^"]+)"', (site / "index.html").read_text())
    assert (site / icon).is_file()


def test_an_answer_unfolds_by_mouse_and_by_keyboard(tab):
    tab.goto("book/start-here.html")
    answer = tab.locator("details.answer").first
    text = answer.locator("p").first
    expect(text).to_be_hidden()
    answer.locator("summary").click()
    expect(text).to_be_visible()
    tab.keyboard.press("Enter")
    expect(text).to_be_hidden()


def test_the_search_box_leads_to_a_chapter(tab):
    tab.goto("book/index.html")
    tab.locator(".search-button-field:visible").first.click()
    tab.keyboard.type("checkpointing")
    tab.keyboard.press("Enter")
    tab.wait_for_url(re.compile("search.html"))
    tab.locator("#search-results a[href*='book/checkpointing.html']").first.click()
    expect(tab.locator("article h1")).to_contain_text("heckpointing")


def test_the_menu_opens_on_a_phone(tab):
    tab.set_viewport_size(PHONE)
    tab.goto("book/start-here.html")
    tab.locator(".primary-toggle:visible").click()
    tab.get_by_role("link", name="Glossary", exact=True).locator("visible=true").first.click()
    expect(tab.locator("article h1")).to_contain_text("Glossary")


def test_the_download_button_saves_a_notebook(tab):
    tab.goto("book/start-here.html")
    with tab.expect_download() as download:
        tab.get_by_role("link", name="Download as a notebook").click()
    assert download.value.suggested_filename == "chapter-start-here.ipynb"
    assert json.loads(download.value.path().read_text(encoding="utf-8"))["nbformat"] == 4


@pytest.mark.parametrize("paper", ["A4", "Letter"])
def test_the_cheat_sheet_prints_on_one_page(tab, paper):
    def sheets(page_name):
        tab.goto(f"book/{page_name}.html")
        return len(re.findall(rb"/Type\s*/Page\b", tab.pdf(format=paper)))

    assert sheets("cheat-sheet") == 1
    assert sheets("glossary") > 1
