import pytest
from playwright.sync_api import sync_playwright

from tests.support.datasets import make_box, write_yolo_dataset
from tests.support.html_report import find_browser

OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
UNSAFE_CLASS_NAMES = ['<img src=x onerror="alert(1)">', "a|b `c` \x1b[31m*d*", "볼트"]
UNSAFE_IMAGE_NAMES = [
    "=1+1.png",
    "<b>|@me.png",
    "아주_긴_" * 7 + "1.png",
    "x" * 60 + "1" + "x" * 60 + ".png",
    "x" * 60 + "2" + "x" * 60 + ".png",
]


@pytest.fixture
def unsafe_names_project(project):
    """A project whose names need escaping or truncation in a terminal, HTML, Markdown and CSV."""
    labels = {name: [(cls, make_box(cls)) for cls in range(3)] for name in UNSAFE_IMAGE_NAMES}
    write_yolo_dataset(project.path / "odd", labels, UNSAFE_CLASS_NAMES)
    project.write_ini("detgate_data = odd")
    project.write_detections([[(0, 0.9, make_box(0)), (1, 0.9, make_box(4)), (1, 0.9, make_box(2))]] * 5)
    project.write_gate("min_recall(0.5, cls='*')")
    return project


@pytest.fixture(scope="module")
def browser():
    path = find_browser("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE_FLAGS)


@pytest.fixture
def open_report(browser):
    """A function that runs pytest and opens the report. Any script error, alert or external request fails the test."""
    pages, errors = [], []

    def record_request(request):
        if not request.url.startswith("data:") and not request.is_navigation_request():
            errors.append(request.url)

    def open_page(project, *flags, fragment="", run=True, **options):
        if run:
            project.run("--detgate-html=r.html", *flags)
        page = browser.new_page(**options)
        pages.append(page)
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
        page.on("request", record_request)
        page.goto((project.path / "r.html").as_uri() + fragment)
        if options.get("java_script_enabled", True):
            page.wait_for_selector("body.ready")
        return page

    yield open_page
    for page in pages:
        page.close()
    assert errors == []
