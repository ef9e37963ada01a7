"""The HTML report in Debian's Firefox, driven over WebDriver BiDi because Playwright supports only its own build."""

import json
import subprocess
from itertools import count

import pytest
from websockets.sync.client import connect

from tests.support.datasets import DETECTIONS
from tests.support.html_report import find_browser

pytestmark = pytest.mark.browser

# A new profile would otherwise look for updates and remote settings. The report needs no DNS.
OFFLINE_PREFERENCES = 'user_pref("network.dns.disabled", true);\nuser_pref("network.proxy.type", 0);\n'
HELPERS = """
const query = (selector) => document.querySelector(selector);
const getTexts = (selector) => [...document.querySelectorAll(selector)].map((node) => node.textContent);
const waitUntil = async (isDone) => { while (!isDone()) await new Promise((resolve) => setTimeout(resolve, 20)); };
await waitUntil(() => query("body.ready"));
"""


class FirefoxClient:
    def __init__(self, socket):
        self._socket, self._ids = socket, count(1)
        self.send("session.new", capabilities={})
        self.context = self.send("browsingContext.create", type="tab")["context"]

    def send(self, method, **params):
        self._socket.send(json.dumps({"id": next(self._ids), "method": method, "params": params}))
        response = json.loads(self._socket.recv(timeout=60))
        assert response["type"] == "success", response
        return response["result"]

    def open(self, path):
        self.send("browsingContext.navigate", context=self.context, url=path.as_uri(), wait="complete")

    def run(self, statements):
        expression = f"(async () => {{ {HELPERS} {statements} }})().then((value) => JSON.stringify(value ?? null))"
        response = self.send(
            "script.evaluate", expression=expression, target={"context": self.context}, awaitPromise=True
        )
        assert response["type"] == "success", response
        return json.loads(response["result"]["value"])


@pytest.fixture
def firefox(tmp_path):
    (tmp_path / "user.js").write_text(OFFLINE_PREFERENCES)
    command = [find_browser("firefox-esr", "firefox"), "--headless", "--profile", tmp_path, "--remote-debugging-port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(line.split()[-1] for line in process.stderr if "WebDriver BiDi listening" in line)
            with connect(f"{address}/session", proxy=None, max_size=None) as socket:
                yield FirefoxClient(socket)
        finally:
            process.terminate()


def test_filters_curves_and_viewer_work_in_firefox(project, firefox):
    project.write_gate("max_lost(0)")
    project.run("--detgate-update-baseline")
    project.write_detections([DETECTIONS[0][1:], *DETECTIONS[1:]])
    project.run("--detgate-html=r.html")
    firefox.open(project.path / "r.html")

    assert firefox.run("query('.confusion .incorrect a').click(); return getTexts('#images-1 .card code')") == [
        "night/c.png",
        "day/a.png",
    ]
    go_back = "history.back(); await waitUntil(() => getTexts('#images-1 .card').length > 2); return location.hash"
    assert firefox.run(go_back) == ""

    readout = firefox.run("""
        const conf = query('[data-part=conf]');
        conf.value = 0.05;
        conf.dispatchEvent(new Event('change'));
        return query('[data-part=readout]').textContent""")
    assert "(tp 5, fp 2, fn 2)" in readout

    tags = firefox.run("query('#gate-1 button.frames').click(); return getTexts('dialog text')")
    assert {"1 bolt 0.90", "1 bolt"} <= set(tags)
    widths = firefox.run("""
        const getWidth = () => query('dialog g[data-kind=lost]').getBoundingClientRect().width;
        const before = getWidth();
        query('[data-part=zoom-in]').click();
        return [before, getWidth()]""")
    assert widths[1] > 1.4 * widths[0] > 0
