"""`fleet ui`, and short ways to use its pages in a browser."""

import contextlib
import http.client
import os
import re
from urllib.parse import urlencode

from playwright.sync_api import expect

from tests.harness.cluster import FLEET
from tests.harness.processes import Process, free_port

MARKUP = """<img src=x onerror="alert(1)"><b>&amp;</b>"""

expect.set_options(timeout=90_000)


class Dashboard(Process):
    def __init__(self, folder, **variables):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}/"
        super().__init__([*FLEET, "ui", "--port", self.port], folder / "ui.log", {**os.environ, **variables})

    def __enter__(self):
        self.start().wait_until(lambda: self.url in self.output(), "the dashboard")
        self.link = re.search(r"is at (\S+)", self.output())[1]
        token = self.link.partition("?token=")[2]
        self.login = {"Authorization": f"Bearer {token}"} if token else {}
        return self

    def __exit__(self, *_):
        self.kill()
        assert "Traceback" not in self.output(), self.output()

    def sign_in(self, page):
        assert page.context.request.get(self.link).url == self.url

    def job(self, job_id, **more):
        return f"{self.url}job?{urlencode({'id': job_id, **more})}"

    def ask(self, path, method="GET", headers=None, **query):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, f"{path}?{urlencode(query)}", headers={**self.login, **(headers or {})})
            reply = connection.getresponse()
            reply.text = reply.read().decode()
        return reply


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).first.press("Enter")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).press("Enter")


def state(page):
    return page.locator(".title .badge")


def row(page, text):
    return page.locator("tbody tr", has_text=text)


def shows_as_text(page, where):
    expect(page.locator(where).filter(has_text=MARKUP).first).to_be_visible()
    assert page.locator("main img, main b, dialog img, #banners img").count() == 0
