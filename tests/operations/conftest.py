"""A browser, and a dashboard of the shared fleet."""

import pytest
from playwright.sync_api import sync_playwright

from tests.harness.dashboard import Dashboard
from tests.harness.processes import program

QUIET = ("gpu", "quic", "background-networking", "component-update", "sync")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{name}" for name in QUIET)]
        yield playwright.chromium.launch(executable_path=program("chromium"), args=flags)


@pytest.fixture
def page(browser):
    """No page may raise, break its policy, run a user's script or ask another origin for anything."""
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(90_000)
        page.failures_expected = False

        def heard(message):
            if message.type == "error" and not (page.failures_expected and "Failed to load resource" in message.text):
                faults.append(message.text)

        def asked(request):
            if not request.is_navigation_request() and request.url.split("/")[2] != page.url.split("/")[2]:
                faults.append(request.url)

        page.on("console", heard)
        page.on("request", asked)
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("dialog", lambda dialog: (faults.append("a script ran"), dialog.dismiss()))
        yield page
        assert faults == []


@pytest.fixture(scope="module")
def _shared_dashboard(_shared_cluster, tmp_path_factory):
    with Dashboard(tmp_path_factory.mktemp("ui"), **_shared_cluster.env) as shared:
        yield shared


@pytest.fixture
def ui(cluster, _shared_dashboard, request):
    if "page" in request.fixturenames:
        _shared_dashboard.sign_in(request.getfixturevalue("page"))
    return _shared_dashboard
