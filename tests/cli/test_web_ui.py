"""Tests the web UI in headless Chromium against a real server."""

import base64
import io
import json
import re
import shutil

import pytest
from PIL import Image
from selenium import webdriver
from selenium.webdriver import Keys
from selenium.webdriver.support.wait import WebDriverWait

from support.models import make_scripted_model
from support.server import Server

MARKUP = "<img src=x onerror=alert(1)> <script>alert(2)</script>"
CONTENT = f"Ça va, **really**: {MARKUP}\n```html\n<b>2**3**4</b>\n```\nUse `a<b`."
CALL = "<|tool_call_start|>[get_weather(city='<i>Oslo</i>')]<|tool_call_end|>"
TOOL = {"name": "get_weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}

RECORD_REQUESTS = """
const send = window.fetch;
window.requests = [];
window.fetch = (route, options) => (options.body && requests.push(JSON.parse(options.body)), send(route, options));
"""
STORE_IN_VERSION_1 = """
const [record, done] = arguments;
const request = indexedDB.open("runnel", 1);
request.onupgradeneeded = () => request.result.createObjectStore("chats", {keyPath: "id"}).put(record);
request.onsuccess = () => done(request.result.close());
"""
DISPATCH_FILE_EVENT = """
const [event, name, type, content] = arguments;
const data = new DataTransfer();
data.items.add(new File([Uint8Array.from(content)], name, {type}));
document.dispatchEvent(event === "paste" ? new ClipboardEvent(event, {clipboardData: data})
                                         : new DragEvent(event, {dataTransfer: data}));
"""


@pytest.fixture(scope="module")
def browser():
    driver = shutil.which("chromedriver")
    binary = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not driver or not binary:
        pytest.skip("Chromium and its driver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in [
        "--headless",
        "--no-sandbox",  # Chromium's sandbox cannot start in a container
        "--disable-dev-shm-usage",
        "--disable-gpu",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--blink-settings=primaryPointerType=4",  # fine pointer (mouse)
        "--window-size=1100,800",
    ]:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as session:
        yield session


@pytest.fixture(scope="module")
def scripted_server():
    with Server(make_scripted_model(f"<think>Let me see.</think>{CONTENT}"), "-a", "talker", "-c", 512) as server:
        yield server


class Page:
    def __init__(self, browser, server):
        self.browser = browser
        browser.execute_cdp_cmd("Storage.clearDataForOrigin", {"origin": server.url, "storageTypes": "all"})
        browser.get_log("browser")
        browser.get("about:blank")
        browser.get(server.url)
        browser.execute_script(RECORD_REQUESTS)

    def reload(self):
        self.browser.refresh()
        self.browser.execute_script(RECORD_REQUESTS)

    def get_texts(self, selector):
        return self.browser.execute_script(
            "return [...document.querySelectorAll(arguments[0])].map((node) => node.textContent)", selector
        )

    def list_conversation_titles(self):
        """Opens the conversation list and returns its titles."""
        self["#open-chats"].click()
        self["#chats[open]"]
        return [link.text.splitlines()[0] for link in self.find_all("#chats a")]

    def press_keys(self, *keys):
        webdriver.ActionChains(self.browser).send_keys(*keys).perform()

    def tab_to(self, name):
        for _ in range(40):
            self.press_keys(Keys.TAB)
            if self.browser.switch_to.active_element.accessible_name.startswith(name):
                return
        raise AssertionError(f"40 Tab presses did not focus an element named {name}")

    def find_all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def wait_for_condition(self, condition):
        return WebDriverWait(self.browser, 60, 0.02).until(lambda _: condition())

    def __getitem__(self, selector):
        return self.wait_for_condition(lambda: self.find_all(selector))[-1]

    def apply_settings(self, **settings):
        self["#open-settings"].click()
        for name, value in settings.items():
            self["#" + name.replace("_", "-")].send_keys(value)
        self["#settings button"].click()

    def wait_for_response(self):
        """Waits until the response is complete, and returns the last request body."""
        self["article:last-child[aria-busy=false]"]
        return self.browser.execute_script("return requests.at(-1)")

    def send_message(self, *keys):
        self["#prompt"].send_keys(*keys, Keys.ENTER)
        return self.wait_for_response()

    def edit_assistant_message(self, text):
        self[".assistant .edit"].click()
        self.browser.execute_script("arguments[0].value = arguments[1]", self[".editor textarea"], text)
        self[".editor .primary"].click()


def test_model_selector_lists_models_and_persists_selection(browser, tmp_path):
    for name in ("one", "two"):
        (tmp_path / f"{name}.gguf").symlink_to(make_scripted_model(f"I am {name}."))
    with Server(None, "--models-dir", tmp_path) as server:
        page = Page(browser, server)
        page["#models option[value=two]"].click()
        assert page.send_message("Hello.")["model"] == "two" and "I am two." in page["article"].text
        browser.refresh()
        assert page["#models"].get_attribute("value") == "two"


def test_conversation_renders_messages_and_sends_history(browser, scripted_server):
    page = Page(browser, scripted_server)
    page.wait_for_condition(lambda: page["#model"].text == "talker")
    page.apply_settings(system="Be brief.", temperature="0.5")
    page.send_message("<b>Hi</b>", Keys.SHIFT, Keys.ENTER, Keys.NULL, "there")

    assert page[".user .text"].text == "<b>Hi</b>\nthere"
    assert page.get_texts(".answer :is(p, pre)") == [f"Ça va, really: {MARKUP}", "<b>2**3**4</b>", "Use a<b."]
    assert [node.tag_name for node in page.find_all(":is(.answer p, pre, .user .text) *")] == ["strong", "code"]
    assert not page[".reasoning"].is_displayed()
    page["summary"].click()
    assert page[".reasoning"].text == "Let me see."

    request = page.send_message("More")
    assert request["temperature"] == 0.5
    contents = [message["content"] for message in request["messages"]]
    assert contents == ["Be brief.", "<b>Hi</b>\nthere", CONTENT, "More"]
    page["article:last-child .again"].click()
    assert page.wait_for_response() == request
    assert len(page.find_all("article")) == 4
    cached_token_count, prompt_token_count = re.fullmatch(
        r"\d+ tokens · [\d.]+ tokens/s · (\d+) of (\d+) cached", page[".speed"].text
    ).groups()
    assert (
        int(prompt_token_count)
        == scripted_server.chat({"messages": request["messages"]})["usage"]["prompt_tokens"]
        > int(cached_token_count)
        > 0
    )

    page["#new-chat"].click()
    assert len(page.send_message("Anew")["messages"]) == 2
    assert browser.get_log("browser") == []  # no script errors or content security policy violations


def test_markdown_is_rendered(browser, scripted_server):
    page = Page(browser, scripted_server)
    page.send_message("Hi")
    page.edit_assistant_message(
        "## Plan\n3. *one*\n4. ~~two~~\n   - [x] `a &amp; b`\n\n> R&amp;D, main.py\n\n"
        "| a | b |\n|---|--:|\n| 1 \\| 2 | [site](https://example.org/?a=1&b=2) |"
    )
    expected_texts = {
        "h2": "Plan",
        "ol[start='3'] > li > em": "one",
        "li > del": "two",
        "ol ul code": "a &amp; b",
        "blockquote": "R&D, main.py",
        "tbody td:first-child": "1 | 2",
        "td > a[href='https://example.org/?a=1&b=2'][rel~=noreferrer]": "site",
    }
    assert {selector: page[f".answer {selector}"].text for selector in expected_texts} == expected_texts
    assert page["ol ul"].text.startswith("☑") and page["td"].value_of_css_property("text-align") == "right"
    assert len(page.find_all(".answer a")) == 1


def test_model_output_cannot_run_scripts_or_load_resources(browser, scripted_server):
    page = Page(browser, scripted_server)
    page.send_message("Hi")
    markup = ["<div onclick=x()>", "<style>*{color:red}</style>", "<!-- c -->", "<pre><svg onload=x()>", "<a href=//b>"]
    urls = ["javascript:x()", "JaVaScRiPt&colon;x()", "&#106;avascript:x()", "data:text/html,x", "/health", "//b"]
    links = [f"[l]({url}) ![p]({url})" for url in urls]
    images = [
        f"![a cat]({scripted_server.url}/cat.png)",
        '![a" onerror="x()](x "t\\" onload=\\"x()")',
        "<javascript:x()>",
    ]
    page.edit_assistant_message("\n\n".join(markup + links + images))

    assert page.get_texts(".answer p")[: len(markup)] == markup
    assert {node.tag_name for node in page.find_all(".answer *")} == {"p", "span", "a"}
    assert [(link.text, link.get_attribute("href")) for link in page.find_all(".answer a")] == [
        ("Image: a cat", f"{scripted_server.url}/cat.png")
    ]
    fetched = browser.execute_script("return performance.getEntriesByType('resource').map(({name}) => name)")
    assert {name.removeprefix(scripted_server.url) for name in fetched} == {
        "/v1/models",
        "/props",
        "/v1/chat/completions",
    }
    assert browser.get_log("browser") == []

    page.edit_assistant_message(">" * 20_000 + " deep")
    assert page.get_texts(".answer")[0].strip().endswith("deep")


def test_conversations_persist_across_reload_and_can_be_exported_and_deleted(browser, scripted_server, tmp_path):
    page = Page(browser, scripted_server)
    page.send_message("First:  é/ü?")
    page["#new-chat"].click()
    page.send_message("Second")
    speed = page[".speed"].text
    page.reload()
    assert page[".speed"].text == speed and page.get_texts(".reasoning") == ["Let me see."]
    assert [message["content"] for message in page.send_message("More")["messages"]] == ["Second", CONTENT, "More"]
    assert page.list_conversation_titles() == ["Second", "First: é/ü?"]

    browser.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)})
    page["#chats .export"].click()
    page.wait_for_condition((tmp_path / "First é ü.json").exists)
    exported = json.loads((tmp_path / "First é ü.json").read_text())
    assistant_message = {"role": "assistant", "content": CONTENT, "reasoning_content": "Let me see."}
    assert (exported["version"], exported["messages"]) == (
        1,
        [{"role": "user", "content": "First:  é/ü?"}, assistant_message],
    )

    page["#chats a"].click()
    page.wait_for_condition(lambda: page.get_texts(".user .text") == ["First:  é/ü?"])
    page.list_conversation_titles()
    page["#chats .delete"].click()
    browser.switch_to.alert.accept()
    page.wait_for_condition(lambda: len(page.find_all("#chats li")) == 1)
    assert page.find_all("article") == []
    page.reload()
    assert page.list_conversation_titles() == ["Second"]


def test_both_versions_are_kept_when_two_tabs_continue_one_conversation(browser, scripted_server):
    page = Page(browser, scripted_server)
    page.send_message("Start")
    first_tab, original_url = browser.current_window_handle, browser.current_url
    browser.switch_to.new_window("tab")
    browser.get(original_url)
    page.reload()
    page[".assistant"]
    page.send_message("From the second tab")
    browser.close()
    browser.switch_to.window(first_tab)
    page.send_message("From the first tab")

    page.reload()
    page.wait_for_condition(lambda: page.get_texts(".user .text") == ["Start", "From the first tab"])
    assert browser.current_url != original_url
    browser.get(original_url)
    page.wait_for_condition(lambda: page.get_texts(".user .text") == ["Start", "From the second tab"])
    assert page.list_conversation_titles() == ["Start", "Start"]


def test_version_1_stored_conversation_is_loaded(browser, scripted_server):
    page = Page(browser, scripted_server)
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    assistant_message = {"role": "assistant", "text": "Look.", "reasoning": "", "calls": [call], "results": ["4"]}
    turns = [
        {"role": "user", "text": "Old", "attachments": [{"name": "a.txt", "text": "A"}]},
        assistant_message | {"timings": None, "ending": "tool_calls", "failure": ""},
    ]
    browser.execute_async_script(STORE_IN_VERSION_1, {"id": "old", "title": "Old", "updated": 1, "turns": turns})
    browser.get(f"{scripted_server.url}/#old")
    assert page[".call input"].get_attribute("value") == "4"
    assert [message["content"] for message in page.send_message("On")["messages"]] == [
        "a.txt:\n```\nA\n```\n\nOld",
        "Look.",
        "4",
        "On",
    ]


def test_messages_can_be_edited_and_copied_by_keyboard(browser, scripted_server):
    page = Page(browser, scripted_server)
    permissions = {"origin": scripted_server.url, "permissions": ["clipboardReadWrite", "clipboardSanitizedWrite"]}
    browser.execute_cdp_cmd("Browser.grantPermissions", permissions)
    page.press_keys("One", Keys.ENTER)
    page.wait_for_response()
    page.tab_to("Edit")
    page.press_keys(Keys.ENTER, " or so", Keys.ESCAPE, Keys.ENTER, "!", Keys.ENTER)
    assert page.wait_for_response()["messages"] == [{"role": "user", "content": "One!"}]
    page.press_keys("Two", Keys.ENTER)
    page.wait_for_response()

    for expected_text in ["One!", "<b>2**3**4</b>", CONTENT]:
        page.tab_to("Copy")
        page.press_keys(Keys.ENTER)
        page.wait_for_condition(lambda: browser.switch_to.active_element.text == "Copied")
        assert browser.execute_async_script("navigator.clipboard.readText().then(arguments[0])") == expected_text

    # Regenerating the first response would discard the second turn, so the UI copies the conversation.
    page.tab_to("Try again")
    page.press_keys(Keys.ENTER)
    assert len(page.wait_for_response()["messages"]) == 1
    page.tab_to("Conversations")
    page.press_keys(Keys.ENTER)
    page["#chats[open]"]
    page.tab_to("Delete")
    page.tab_to("One!")
    page.press_keys(Keys.ENTER)
    page.wait_for_condition(lambda: page.get_texts(".user .text") == ["One!", "Two"])


def test_text_attachments_are_decoded_or_rejected(browser, scripted_server, tmp_path):
    page = Page(browser, scripted_server)
    encodings = ["utf-8", "utf-8-sig", "utf-16"]
    for count, encoding in enumerate(encodings, 1):
        (tmp_path / f"{encoding}.md").write_bytes("<i>é</i>\r\n```\r\n".encode(encoding))
        page["#picker"].send_keys(str(tmp_path / f"{encoding}.md"))
        page[f"#attached button:nth-child({count})"]
    for name, content, expected_error in [
        ("a.pdf", b"%PDF\0", "not a text"),
        ("b.txt", b"caf\xe9", "not a text"),
        ("c", b"", "empty"),
    ]:
        browser.execute_script(DISPATCH_FILE_EVENT, "drop", name, "", list(content))
        page.wait_for_condition(lambda name=name: page["#notice"].text.startswith(name))
        assert expected_error in page["#notice"].text

    quoted = [f"{encoding}.md:\n````\n<i>é</i>\n```\n````" for encoding in encodings]
    assert page.send_message("Sum up")["messages"] == [{"role": "user", "content": "\n\n".join([*quoted, "Sum up"])}]
    assert page.get_texts(".user .file") == [f"{encoding}.md" for encoding in encodings]


def test_rejected_message_is_excluded_from_next_request(browser, scripted_server):
    page = Page(browser, scripted_server)
    browser.execute_script("document.getElementById('prompt').value = 'x y '.repeat(600)")
    page.send_message()
    assert "exceeds the available context" in page["article .error"].text
    assert page.send_message("Hi")["messages"] == [{"role": "user", "content": "Hi"}]


def test_stop_button_cancels_generation(browser):
    with Server(make_scripted_model("On and on."), "--ignore-eos") as server:
        page = Page(browser, server)
        page["#prompt"].send_keys("Go", Keys.ENTER)
        page.wait_for_condition(lambda: browser.execute_script("return document.querySelector('.answer').textContent"))
        page["#stop"].click()
        page.wait_for_response()
        assert page[".speed"].text.endswith("stopped")
        assert page["#send"].is_displayed()
        server.wait_for_load(0)
        partial_content = page.get_texts(".answer")
        page.reload()
        assert page[".speed"].text.endswith("stopped") and page.get_texts(".answer") == partial_content


def test_api_key_dialog_and_tool_call_loop_succeed(browser):
    with Server(make_scripted_model(CALL, after_tool="It is mild."), "--api-key", "sesame") as server:
        page = Page(browser, server)
        page["dialog[open] #key"].send_keys("wrong", Keys.ENTER)
        page.wait_for_condition(lambda: "did not accept" in page["#key-error"].text)
        page["#key"].send_keys("sesame", Keys.ENTER)
        page.wait_for_condition(lambda: "scripted" in page["#model"].text)

        page.apply_settings(tools=json.dumps([TOOL]))
        assert page.send_message("Weather?")["tools"] == [{"type": "function", "function": TOOL}]
        assert page[".call b"].text == "get_weather"
        assert json.loads(page[".call pre"].text) == {"city": "<i>Oslo</i>"}

        page[".call input"].send_keys("12 degrees", Keys.ENTER)
        _, call, result = page.wait_for_response()["messages"]
        assert result == {"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": "12 degrees"}
        assert page[".answer"].text == "It is mild."


def test_images_can_be_pasted_dropped_and_attached(browser, vision_server, scripted_server, tmp_path):
    files = []
    for color in ["red", "green", "blue", "white"]:
        Image.new("RGB", (40, 30), color).save(buffer := io.BytesIO(), "PNG")
        files.append(buffer.getvalue())
    (tmp_path / "a.png").write_bytes(files[0])

    page = Page(browser, vision_server)
    page.wait_for_condition(page["#vision-hint"].is_displayed)
    page.apply_settings(max_tokens="4")
    page["#picker"].send_keys(str(tmp_path / "a.png"))
    for count, event in enumerate(["paste", "drop", "drop"], 1):
        page[f"#attached button:nth-child({count})"]
        browser.execute_script(DISPATCH_FILE_EVENT, event, f"{count}.png", "image/png", list(files[count]))
    page["[aria-label='Remove 3.png']"].click()
    browser.execute_script(DISPATCH_FILE_EVENT, "drop", "c.heic", "image/heic", [0])
    assert "c.heic is not" in page["#notice"].text

    *images, text = page.send_message("Which?")["messages"][0]["content"]
    assert [base64.b64decode(part["image_url"]["url"].split(",")[1]) for part in images] == files[:3]
    assert (text["text"], page["article .error"].text) == ("Which?", "")
    assert [image.get_property("naturalWidth") for image in page.find_all(".user img")] == [40] * 3

    page = Page(browser, scripted_server)
    browser.execute_script(DISPATCH_FILE_EVENT, "drop", "b.png", "image/png", list(files[0]))
    assert "does not support images" in page["#notice"].text


@pytest.mark.parametrize(("scheme", "is_dark"), [("light", False), ("dark", True)])
def test_layout_fits_mobile_viewport_and_follows_color_scheme(browser, scripted_server, scheme, is_dark):
    device_metrics = {"width": 360, "height": 640, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", device_metrics)
    browser.execute_cdp_cmd(
        "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
    )
    try:
        page = Page(browser, scripted_server)
        page["#prompt"].send_keys("w" * 80)
        page["#send"].click()
        page.wait_for_response()
        page.edit_assistant_message(f"```\n{'w' * 80}\n```\n\n{'| wide ' * 12}|\n{'|-' * 12}|")
        assert [page[part].get_property("scrollWidth") for part in ("html", "main")] == [360, 360]
        assert all(control.accessible_name for control in page.find_all("button, textarea") if control.is_displayed())
        screenshot = Image.open(io.BytesIO(browser.get_screenshot_as_png())).convert("L")
        assert (screenshot.getpixel((2, 320)) < 128) == is_dark
    finally:
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
