import io
import json
import os
import shutil
import sys

import pytest
from playwright.sync_api import sync_playwright

from nanoserve import cli
from nanoserve.trace import stand_in
from nanoserve.trace.scenarios import SCENARIOS
from tests.trace.helpers import DESKTOP

BROWSERS = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs `nanoserve` in this process, in an empty folder, with a pipe for its input."""
    monkeypatch.chdir(tmp_path)

    def call(*args, stdin=""):
        data = stdin.encode() if isinstance(stdin, str) else stdin
        pipe = io.TextIOWrapper(io.BufferedReader(io.BytesIO(data)), "utf-8")
        monkeypatch.setattr(sys, "stdin", pipe)
        return cli.main([str(arg) for arg in args]), *capsys.readouterr()

    return call


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    """A model's folder, and options that load it at once. One of its two layers has a window."""
    folder = tmp_path_factory.mktemp("hybrid")
    config = {
        "model_type": "mistral",
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
        "vocab_size": 1024,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 256,
    }
    (folder / "config.json").write_text(json.dumps(config))
    prompts = (prompt for scenario in SCENARIOS.values() for prompt in scenario.prompts)
    stand_in._tokenizer(prompts).save(str(folder / "tokenizer.json"))
    return folder, {
        "load_format": "dummy",
        "backend": "reference",
        "block_size": 4,
        "num_threads": 1,
    }


@pytest.fixture(scope="module")
def tab():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"none of {', '.join(BROWSERS)} is on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])
        tab = browser.new_page()
        tab.set_default_timeout(120_000)
        yield tab
        browser.close()


@pytest.fixture
def show(tab, tmp_path):
    """Opens a trace. Any console message, error or network request then fails the test."""
    noise, path = [], tmp_path / "page.html"
    listeners = {
        "console": lambda message: noise.append(message.text),
        "pageerror": lambda error: noise.append(error),
        "request": lambda request: request.url == path.as_uri() or noise.append(request.url),
    }
    for name, listener in listeners.items():
        tab.on(name, listener)

    def open_page(trace, *, inline=False, size=DESKTOP, theme="light", link=""):
        tab.goto("about:blank")  # or a change of link alone would not load the page again
        tab.set_viewport_size(size)
        tab.emulate_media(color_scheme=theme)
        if inline:
            path.write_text(f"<!doctype html><h1>A notebook</h1>{trace._repr_html_()}", "utf-8")
        else:
            trace.save(path)
        tab.goto(path.as_uri() + link)
        return tab

    yield open_page
    for name, listener in listeners.items():
        tab.remove_listener(name, listener)
    assert not noise
