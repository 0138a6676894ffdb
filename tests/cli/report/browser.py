"""Drives headless Chromium through its debugging pipe. It is given no way to reach any host."""

import base64
import json
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager

PROGRAM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
FLAGS = [
    "--headless",
    *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),  # As root it won't start with one.
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--hide-scrollbars",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--remote-debugging-pipe",
]
# Observers are told in the order in which they were made, so the page has drawn its charts before this one is told.
DRAWN = """new Promise(function check(done) {
    if (document.readyState !== "complete") return setTimeout(check, 20, done);
    window.waiting = new IntersectionObserver((_, observer) => (observer.disconnect(), setTimeout(done)));
    waiting.observe(document.body);
})"""


@contextmanager
def chromium(profile):
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null', "sh", PROGRAM, *FLAGS]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command, f"--user-data-dir={profile}"], start_new_session=True, **pipes) as process:
        try:
            yield Browser(process)
        finally:
            os.killpg(process.pid, signal.SIGKILL)


class Browser:
    def __init__(self, process):
        self._process, self._unread, self._calls, self._session, self.events = process, b"", 0, {}, []
        target = self.call("Target.createTarget", url="about:blank")["targetId"]
        self._session = self.call("Target.attachToTarget", targetId=target, flatten=True)
        for domain in ("Page", "Network", "Runtime", "Log"):
            self.call(f"{domain}.enable")

    def call(self, method, **parameters):
        self._calls += 1
        request = {"id": self._calls, "method": method, "params": parameters, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while (reply := self._receive()).get("id") != self._calls:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def open(self, page, width=1280, height=900, scale=1, fragment="", touch=False):
        self.visit("about:blank")  # Or a URL that differs only in its fragment would not be loaded again.
        self.call(
            "Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=scale, mobile=touch
        )
        self.call("Emulation.setTouchEmulationEnabled", enabled=touch)
        self.mouse("mouseMoved", 0, 0)
        self.visit(page.as_uri() + fragment)
        assert self.problems() == []

    def visit(self, url):
        """Waits for this very navigation. On a busy machine, the previous page's events can still be on their way."""
        self.events.clear()
        loader = self.call("Page.navigate", url=url)["loaderId"]
        while not any(event["frame"]["loaderId"] == loader for event in self.seen("Page.frameNavigated")):
            self._receive()
        self.run(DRAWN)

    def back(self):
        history = self.call("Page.getNavigationHistory")
        self.events.clear()
        self.call("Page.navigateToHistoryEntry", entryId=history["entries"][history["currentIndex"] - 1]["id"])
        while not self.seen("Page.frameNavigated"):
            self._receive()
        self.run(DRAWN)

    def run(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def click(self, selector):
        self.run(f"document.querySelector({json.dumps(selector)}).click()")
        self.run(DRAWN)

    def place(self, selector, across=0.5, down=0.5):
        """Scrolls to an element, and gives the point at those shares of its width and height."""
        element = f"document.querySelector({json.dumps(selector)})"
        self.run(f"{element}.scrollIntoView({{block: 'center'}}), {DRAWN}")
        box = self.run(f"{element}.getBoundingClientRect().toJSON()")
        return box["left"] + across * box["width"], box["top"] + down * box["height"]

    def mouse(self, kind, x, y, **details):
        self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, **details)

    def point_at(self, selector):
        self.mouse("mouseMoved", *(point := self.place(selector)))
        self.run(DRAWN)
        return point

    def press(self, selector, times=1):
        """Clicks with the mouse. Each click carries its count, so a double-click doesn't depend on a clock."""
        point = self.point_at(selector)
        for count in range(1, times + 1):
            for kind in ("mousePressed", "mouseReleased"):
                self.mouse(kind, *point, button="left", clickCount=count)
        self.run(DRAWN)

    def drag(self, selector, start, end):
        start, end = self.place(selector, *start), self.place(selector, *end)
        self.mouse("mousePressed", *start, button="left", clickCount=1)
        self.mouse("mouseMoved", *end, button="left")
        self.mouse("mouseReleased", *end, button="left", clickCount=1)
        self.run(DRAWN)

    def swipe(self, selector, start, end):
        (left, top), (right, bottom) = self.place(selector, *start), self.place(selector, *end)
        for step in range(5):
            point = {"x": left + (right - left) * step / 4, "y": top + (bottom - top) * step / 4}
            self.call("Input.dispatchTouchEvent", type="touchMove" if step else "touchStart", touchPoints=[point])
        self.call("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])
        self.run(DRAWN)

    def type(self, selector, text):
        self.run(f"document.querySelector({json.dumps(selector)}).select()")
        self.call("Input.insertText", text=text)
        self.run(DRAWN)

    def wait_until(self, condition):
        """pytest's own time limit ends the wait if the condition never holds."""
        self.run(f"new Promise(function check(done) {{ ({condition}) ? done() : setTimeout(check, 20, done) }})")

    def texts(self, selector):
        return self.run(f"[...document.querySelectorAll({json.dumps(selector)})].map((each) => each.textContent)")

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def requests(self):
        return [event["request"]["url"] for event in self.seen("Network.requestWillBeSent")]

    def problems(self):
        """Uncaught errors, and what the browser complained of, such as a request that it blocked."""
        return self.seen("Runtime.exceptionThrown") + self.seen("Log.entryAdded")

    def _receive(self):
        while b"\0" not in self._unread:
            block = self._process.stdout.read1(2**20)
            assert block, "Chromium has ended"
            self._unread += block
        message, _, self._unread = self._unread.partition(b"\0")
        self.events.append(json.loads(message))
        return self.events[-1]
