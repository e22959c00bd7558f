"""The page, in headless Chromium against the real daemon and model."""

import json
import shutil

import pytest

from tests.serving import serving, wait_until

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
pytestmark = pytest.mark.real_model

KEY = "sesame"
TIMEOUT_MS = 120_000


@pytest.fixture(scope="module")
def daemon(smollm):
    with serving(smollm, "--api-key", KEY, "--rows", 8) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def browser():
    mac_chrome = "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome"
    program = next(filter(None, map(shutil.which, ["chromium", "google-chrome", mac_chrome])), None)
    if program is None:
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=TIMEOUT_MS)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def locked_page(browser, daemon):
    """Fails the test on any script error, dialog, or request to another server."""
    page, surprises = browser.new_page(), []
    page.set_default_timeout(TIMEOUT_MS)
    page.on("pageerror", lambda error: surprises.append(error))
    page.on("dialog", lambda dialog: (surprises.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.url.startswith(daemon.url) or surprises.append(request.url))
    page.goto(daemon.url)
    yield page
    page.close()
    assert surprises == []


@pytest.fixture
def page(locked_page):
    enter_key(locked_page, KEY)
    expect(locked_page.locator("#prompt")).to_be_focused()
    locked_page.fill("#temperature", "0")
    locked_page.focus("#prompt")
    return locked_page


def enter_key(page, key):
    expect(page.locator("#key")).to_be_focused()
    page.keyboard.type(key + "\n")


def send(page, text):
    page.keyboard.insert_text(text)
    page.keyboard.press("Enter")
    return page.locator("article.assistant").last


def script_reply(page, *deltas, **more):
    """For what so small a model cannot be relied on to write."""
    usage = {"prompt_tokens_details": {}, "kapitsad": {"decode_ms": 1, "prefill_ms": 1}}
    chunks = [*({"choices": [{"delta": delta}]} for delta in deltas), {"choices": [], "usage": usage, **more}]
    body = "".join(f"data: {json.dumps(chunk)}\r\n\r\n" for chunk in chunks) + "data: [DONE]\r\n\r\n"
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=body))
    reply = send(page, "hello")
    expect(reply.locator(".remark")).to_be_visible()
    return reply


def test_a_wrong_key_is_refused_and_the_right_one_survives_a_reload(locked_page, smollm):
    enter_key(locked_page, "wrong")
    expect(locked_page.locator("#notice")).to_have_text("The server refused that key.")
    enter_key(locked_page, KEY)
    locked_page.reload()
    expect(locked_page.locator("#model")).to_have_text(smollm.name)
    expect(locked_page.locator("#key-form")).to_be_hidden()


def test_a_script_tag_in_a_reply_stays_text_and_its_cycles_match_the_log(page, daemon):
    reply = send(page, "Repeat this line exactly:\n<script>alert(1)</script>")
    expect(reply.locator(".remark")).to_contain_text("tokens in")
    expect(reply).to_contain_text("<script>alert(1)")
    assert page.locator("main script").count() == 0

    logged = daemon.events("request")[-1]
    assert logged["emitted_tokens"] > logged["cycles"], "the copy was not drafted"
    expect(page.locator("#num-cycles")).to_have_text(str(logged["cycles"]))
    page.focus("#cycle")
    page.keyboard.press("Home")
    num_accepted = 0
    for number in range(1, logged["cycles"] + 1):
        expect(page.locator("#story")).to_contain_text(f"Cycle {number} of")
        num_accepted += page.locator("#tree .chip.accepted").count()
        page.keyboard.press("ArrowRight")
    assert num_accepted == logged["emitted_tokens"] - logged["cycles"]
    assert page.locator("#cost-chart circle").count() > 0


@pytest.mark.parametrize("stop", [lambda page: page.click("#stop"), lambda page: page.keyboard.press("Escape")])
def test_stopping_frees_the_request_and_keeps_what_was_written(page, daemon, stop):
    num_ended = len(daemon.events("request"))
    reply = send(page, "Write a long story about a lighthouse.")
    expect(reply.locator(".answer p")).to_be_visible()
    stop(page)
    expect(reply.locator(".remark")).to_have_text("Stopped")
    expect(reply.locator(".answer p")).to_be_visible()
    expect(page.locator("#prompt")).to_be_focused()
    assert wait_until(lambda: daemon.events("request")[num_ended:])[0]["outcome"] == "cancelled"


def test_a_refused_message_returns_to_the_box_with_the_reason(page):
    text = "word " * 9000
    send(page, text)
    expect(page.locator("#notice")).to_contain_text("maximum context length")
    expect(page.locator("#prompt")).to_have_value(text)
    assert page.locator("article").count() == 0


def test_reasoning_is_folded_and_markdown_is_drawn_without_markup_from_the_model(page):
    markdown = (
        "# Title\n**bold *both*** `a < b` snake_case_name 2 * 3 * 4\n\n3. one\n   - inner\n4. two\n\n> quoted\n\n"
        "| a | b |\n|---|---|\n| 1 | 2 |\n\n[link](https://example.com) [bad](javascript:alert(1)) "
        "![image](https://example.com/x.png) <img src=x onerror=alert(1)>\n```py\n  <b>unfinished"
    )
    reply = script_reply(page, {"reasoning_content": "Let me think."}, *({"content": char} for char in markdown))
    expect(reply.locator("details p")).to_be_hidden()
    reply.locator("summary").press("Enter")
    expect(reply.locator("details p")).to_be_visible()
    expected = {
        "h3": ["Title"],
        "strong": ["bold both"],
        "em": ["both"],
        "code": ["a < b", "  <b>unfinished"],
        "ol[start='3'] > li > p": ["one", "two"],
        "ol ul li": ["inner"],
        "blockquote": ["quoted"],
        "th, td": ["a", "b", "1", "2"],
        "a": ["link", "image"],
        "img, b": [],
    }
    assert {selector: reply.locator(selector).all_text_contents() for selector in expected} == expected


@pytest.mark.parametrize("width", [340, 1280])
def test_a_full_tree_and_long_code_fit_the_window(page, width):
    page.set_viewport_size({"width": width, "height": 700})
    parents = [-1, *(row // 3 if row % 2 else row - 1 for row in range(1, 32))]
    texts = [("a", " longer", "\n    ", "漢字")[row % 4] for row in range(32)]
    cycle = {"tokens": parents, "texts": texts, "parents": parents, "path_probs": [0.5] * 32, "accepted_rows": [0, 1]}
    cycle |= {"sources": ["lookup"] * 32, "expected_tokens": 2, "elapsed_ms": 9, "cost_ms_by_rows": {"32": 9}}
    script_reply(page, {"content": "```\n" + "long " * 100}, kapitsad={"cycle": cycle})
    expect(page.locator(".chip")).to_have_count(33)

    assert page.evaluate("document.documentElement.scrollWidth") == width
    frame = page.locator("#tree").bounding_box()
    boxes = page.locator(".chip rect").evaluate_all("(all) => all.map((r) => r.getBoundingClientRect().toJSON())")
    for index, a in enumerate(boxes):
        assert a["right"] <= frame["x"] + frame["width"] and a["bottom"] <= frame["y"] + frame["height"]
        for b in boxes[:index]:
            assert a["right"] < b["left"] or b["right"] < a["left"] or a["bottom"] < b["top"] or b["bottom"] < a["top"]


def test_the_page_follows_the_systems_light_or_dark(page):
    backgrounds = []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert backgrounds == ["rgb(255, 255, 255)", "rgb(20, 23, 27)"]
