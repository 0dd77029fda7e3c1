"""The chat page in Chromium, on a real server. A test that needs a given reply scripts the server's answer."""

import json
import os
import shutil

import pytest

from tests.bench.mock_server import delta, event, usage
from tests.media.files import data_url, image_part, noise, saved
from tests.server.harness import PATIENCE_SECONDS

CHAT = "**/v1/chat/completions"
DONE = b"data: [DONE]\n\n"
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script><b>&amp;</b>'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=PATIENCE_SECONDS * 1000)


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("CULET_TEST_CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    if path is None:
        pytest.skip("needs Chromium, on the PATH or in $CULET_TEST_CHROMIUM")
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=path, args=QUIET) as browser:
        yield browser


@pytest.fixture
def blank(browser):
    faults = []
    with browser.new_page() as page:
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
        yield page
    assert faults == []


@pytest.fixture
def page(blank, smol_server):
    blank.goto(smol_server.url)
    expect(blank.locator("#model")).to_have_text("smol")
    return blank


def ask(page, text):
    page.get_by_label("Message").fill(text)
    with page.expect_request(CHAT) as sent:
        page.keyboard.press("Enter")
    return json.loads(sent.value.post_data)


def finished(page):
    expect(page.locator(".reply").last).to_have_attribute("aria-busy", "false")
    return page.locator(".reply").last


def script(page, *pieces):
    page.route(CHAT, lambda route: route.fulfill(body=b"".join(pieces)), times=1)


def amend(page, **fields):
    page.route(CHAT, lambda route: route.continue_(post_data=route.request.post_data_json | fields))


def test_a_conversation_streams_remembers_and_starts_afresh(page):
    amend(page, temperature=0)
    ask(page, "What is the capital of France?")
    expect(finished(page).locator(".answer")).to_have_text("The capital of France is Paris.")
    expect(page.locator("footer span")).to_contain_text(["first token in", "8 tokens"])

    script(page, DONE)
    assert ask(page, "Why?")["messages"][1] == {"role": "assistant", "content": "The capital of France is Paris."}
    page.get_by_role("button", name="New chat").click()
    script(page, DONE)
    assert ask(page, "Hi")["messages"] == [{"role": "user", "content": "Hi"}]


def test_a_finished_reply_shows_its_speed(page):
    """Tokens that arrive together have no speed, so here the clock moves by 100 ms whenever it is read."""
    page.evaluate("{ let ms = 0; performance.now = () => (ms += 100) }")
    script(page, delta(content="One"), delta(content=" two"), usage(3, 2), DONE)
    ask(page, "Count.")
    expect(finished(page).locator("footer span")).to_have_text(["10 tok/s", "first token in 100 ms", "2 tokens"])


def test_the_key_is_asked_for_until_it_is_right_and_a_live_reply_can_be_stopped(blank, gemma_server):
    page = blank
    page.goto(gemma_server.url)
    for key, note in (("wrong", "until you close this tab"), ("secret", "refused")):
        expect(page.get_by_role("dialog")).to_contain_text(note)
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
    expect(page.locator("#model")).to_have_text("gemma")

    amend(page, ignore_eos=True)
    for _ in range(2):  # The server has one slot, so a second reply shows that the first gave it up.
        ask(page, "Go on for ever.")
        expect(page.locator(".reply[aria-busy=true] footer")).to_contain_text("tok/s")
        page.get_by_role("button", name="Stop").click()
        expect(finished(page).locator("footer")).to_contain_text("Stopped")


def test_reasoning_is_asked_for_and_folded(page):
    script(page, delta(reasoning="Two and two."), delta(content="Four."), usage(3, 9), DONE)
    page.get_by_label("Think").check()
    assert ask(page, "2 + 2?")["chat_template_kwargs"] == {"enable_thinking": True}
    expect(finished(page).locator(".answer")).to_have_text("Four.")
    expect(page.get_by_text("Two and two.")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text("Two and two.")).to_be_visible()


def test_a_refused_question_is_explained_and_left_out_of_the_history(page):
    ask(page, "word " * 600)
    expect(finished(page).get_by_role("alert")).to_contain_text("prompt is too long")
    script(page, delta(content="Half"))
    assert len(ask(page, "Hi")["messages"]) == 1
    expect(finished(page).get_by_role("alert")).to_have_text("The reply broke off.")


def test_no_text_is_ever_html(page):
    places = ["{}", "# {}", "- {}", "> {}", "**{}**", "`{}`", "```{0}\n{0}\n```", "{0}|{0}\n-|-\n{0}|{0}"]
    links = '[a](javascript:alert(1)) [b](data:text/html,x) ![c](http://127.0.0.1:1/"onclick="x)'
    text = "\n\n".join([*(place.format(MARKUP) for place in places), links])
    script(page, delta(reasoning=text), delta(content=text), event(error={"message": MARKUP}))
    ask(page, MARKUP)
    assert finished(page).locator(".answer").text_content().count(MARKUP) == 11
    assert page.locator(".question").text_content() == page.locator(".error").text_content() == MARKUP
    assert page.locator("#turns :is(img, script, b, [onclick])").count() == 0
    assert [link.text_content() for link in page.locator(".answer a").all()] == ["c"]
    assert page.title() == "Culet"


def test_the_browser_itself_refuses_html_from_a_string(page):
    assert "TrustedHTML" in page.evaluate("try { document.body.innerHTML = '<b>' } catch (error) { error.message }")


MARKDOWN = {
    "a **b *c*** `**d**` ~~e~~": "<p>a <strong>b <em>c</em></strong> <code>**d**</code> <del>e</del></p>",
    "snake_case_name, 2 * 3 * 4, \\*x\\*, **open": "<p>snake_case_name, 2 * 3 * 4, *x*, **open</p>",
    "## T\ntext\n***\n> q": "<h2>T</h2><p>text</p><hr><blockquote><p>q</p></blockquote>",
    "3. a\n   * b\n\n4. c\n\nd": '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li>'
    "<li><p>c</p></li></ol><p>d</p>",
    "```py\n# a\n\n  *b*": '<pre data-language="py"><code># a\n\n  *b*</code></pre>',
    "| a |\n|--:|\n| b\\|c |": '<table><thead><tr><th class="right">a</th></tr></thead>'
    '<tbody><tr><td class="right">b|c</td></tr></tbody></table>',
}
RENDER = """async (texts) => {
  const { renderMarkdown } = await import("./static/markdown.js");
  const parent = document.createElement("div");
  for (const text of texts) renderMarkdown(parent, text);
  return parent.innerHTML;
}"""


def test_markdown_comes_out_the_same_whole_or_growing(page):
    for text, html in MARKDOWN.items():
        assert page.evaluate(RENDER, [text]) == html
        assert page.evaluate(RENDER, [text[:end] for end in range(len(text) + 1)]) == html
    for mark in (">", "- ", "*a ", "[", "`"):  # A model that is stuck in a loop.
        assert "end" in page.evaluate(RENDER, [f"{mark * 10_000} a\nend"])


PASTE = """(bytes) => {
  const clipboardData = new DataTransfer();
  clipboardData.items.add(new File([new Uint8Array(bytes)], "pasted", { type: "image/png" }));
  document.activeElement.dispatchEvent(new ClipboardEvent("paste", { clipboardData, bubbles: true }));
}"""


def test_pasted_images_go_with_the_next_message_unless_removed(page):
    unwanted, wanted = saved(noise(40, 30)), saved(noise(120, 90))
    for count, image in enumerate((unwanted, wanted), start=1):
        page.evaluate(PASTE, list(image))
        expect(page.locator("#images img")).to_have_count(count)
    page.get_by_title("Remove").first.click()
    script(page, delta(content="Noise."), DONE)
    (asked,) = ask(page, "What is it?")["messages"]
    assert asked["content"] == [image_part(data_url(wanted)), {"type": "text", "text": "What is it?"}]
    expect(page.locator(".question img")).to_have_js_property("naturalWidth", 120)
    finished(page)
    script(page, DONE)
    first, _, second = ask(page, "And?")["messages"]
    assert (first, second["content"]) == (asked, "And?")
