"""Headless Chromium, driven through its DevTools pipe. Tests that use it are marked `backend`.

with served(folder) as origin, chromium() as page:
    page.open(f"{origin}/index.html")  # or a file's `as_uri()`
    assert page.evaluate("document.title") == "..."
    assert all(url.startswith(origin) for url in page.requests())
"""

import base64
import contextlib
import functools
import http.server
import itertools
import json
import os
import select
import signal
import subprocess
import tempfile
import threading

_PATIENCE_SECONDS = 120
_FLAGS = (
    "--headless",
    "--remote-debugging-pipe",
    "--no-sandbox",  # which does not start as root
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",  # no test leaves this machine
)
WEBGPU_FLAGS = ("--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader")


class Page:
    """One tab."""

    def __init__(self, process):
        self._process, self._numbers = process, itertools.count(1)
        self._unread, self._events, self._session = b"", [], {}
        tab = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **tab)
        for domain in ("Page", "Network", "Runtime"):
            self.call(f"{domain}.enable")

    def open(self, url, *, width=900, height=700):
        """Returns when the page has loaded. Requests and errors count from here."""
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        self._events.clear()
        if fault := self.call("Page.navigate", url=url).get("errorText"):
            raise RuntimeError(f"{url}: {fault}")
        while not self._seen("Page.loadEventFired"):
            self._receive()

    def evaluate(self, expression):
        """The value as JSON's types. A promise is awaited, and an exception is raised here."""
        answer = self.call(
            "Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True
        )
        if "exceptionDetails" in answer:
            raise RuntimeError(_exception_text(answer))
        return answer["result"].get("value")

    def requests(self):
        """Every URL that the page has asked for, with or without success, except inline data."""
        self.evaluate("0")  # which collects the events so far
        urls = (event["request"]["url"] for event in self._seen("Network.requestWillBeSent"))
        return [url for url in urls if not url.startswith(("data:", "blob:"))]

    def errors(self):
        """The exceptions that the page did not catch."""
        self.evaluate("0")
        return list(map(_exception_text, self._seen("Runtime.exceptionThrown")))

    def screenshot(self, path):
        """Save the whole page as a PNG."""
        shot = self.call("Page.captureScreenshot", captureBeyondViewport=True)
        path.write_bytes(base64.b64decode(shot["data"]))

    def call(self, method, **params):
        """Any command of the DevTools protocol."""
        number = next(self._numbers)
        command = {"id": number, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(command).encode() + b"\0")
        self._process.stdin.flush()
        while (message := self._receive()).get("id") != number:
            pass
        if "error" in message:
            raise RuntimeError(f"{method}: {message['error']}")
        return message["result"]

    def _receive(self):
        pipe = self._process.stdout.fileno()
        while b"\0" not in self._unread:
            if not select.select([pipe], [], [], _PATIENCE_SECONDS)[0]:
                raise TimeoutError("Chromium does not answer.")
            if not (chunk := os.read(pipe, 1 << 20)):
                raise RuntimeError("Chromium has stopped. Is `chromium` installed?")
            self._unread += chunk
        text, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(text)
        if "method" in message:
            self._events.append(message)
        return message

    def _seen(self, method):
        return [event["params"] for event in self._events if event["method"] == method]


def _exception_text(holder):
    details = holder["exceptionDetails"]
    return details.get("exception", {}).get("description", details["text"])


@contextlib.contextmanager
def chromium(*flags):
    """A `Page` in a new browser with an empty profile."""
    # Chromium reads commands from descriptor 3 and answers on 4.
    launch = 'exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1'
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile,
        subprocess.Popen(
            ["sh", "-c", launch, "sh", *_FLAGS, *flags, f"--user-data-dir={profile}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "TMPDIR": profile},
            start_new_session=True,
        ) as process,
    ):
        try:
            yield Page(process)
        finally:
            os.killpg(process.pid, signal.SIGKILL)  # with its helpers


class _QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextlib.contextmanager
def served(folder):
    """The origin at which a folder is served, on this machine only."""
    handler = functools.partial(_QuietHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
