import html
import re
import shutil

import pytest

import roofcast

HOSTILE = "</td><img src=x onerror=document.title=1>&amp;"
PLAN = "plan llama-3.1-8b --workload chat --requests 300 --rate 5 --gpu h100 --gpu l40s --tp 1"


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def commands(write):
    kernel = {"ph": "X", "cat": "kernel", "name": HOSTILE, "ts": 0, "dur": 9, "pid": 0, "tid": 7}
    trace = write("trace.json", {"traceEvents": [kernel | {"args": {"device": 0, "stream": 7}}]})
    service = f'gpu = "h100"\nworkload = "chat"\nrate = 2\n[[services]]\nname = "{HOSTILE}"'
    fleet = write("fleet.toml", f'format = 1\nmodel = "llama-3.1-8b"\n{service}')
    needs = 'model = "llama-3.2-1b"\nworkload = "chat"\nrate = 1\nttft = "2s"\ntp = 1'
    services = write("services.toml", f'[[services]]\nname = "{HOSTILE}"\n{needs}')
    return {
        "plan": f"{PLAN} --ttft 2s --no-disaggregate",
        "curve": "plan llama-3.1-8b --workload chat --gpu h100 --gpus 1",
        "allocate": f"allocate {services} --available h100=1",
        "no plan": f"{PLAN} --ttft 1ms",
        "simulate": "simulate example:token-budget --requests 300",
        "train": "train example:train-gpipe",
        "fleet": f"fleet {fleet} --duration 1min",
        "jobs": "fleet example:fleet-jobs",
        "inspect": f"inspect {trace}",
    }


@pytest.mark.parametrize(
    ("name", "images", "title"),
    [
        ("plan", 8, "an hour"),
        ("curve", 2, "speed against cost"),
        ("allocate", 0, "1 service on"),
        ("no plan", 0, "No option"),
        ("simulate", 3, "an hour"),
        ("train", 3, "a step"),
        ("fleet", 2, "1 GPU"),
        ("jobs", 0, "The jobs take"),
        ("inspect", 4, "busy"),
    ],
)
def test_a_page_stands_alone_and_fits_a_phone(
    browser, run, commands, tmp_path, name, images, title
):
    run(commands[name], "--report", path := tmp_path / "page.html")
    page, fetched = browser.new_page(), []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(path.as_uri())
    assert [url for url in fetched if not url.startswith("data:")] == [path.as_uri()]
    assert title in page.inner_text("h1") == page.title()
    assert (HOSTILE in page.inner_text("body")) == (name in ("fleet", "inspect", "allocate"))
    assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * images
    for width in (360, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.close()


def test_the_pages_command_gives_the_same_answer(run, tmp_path):
    load = {"workload": "chat", "rate": 5, "requests": 300, "ttft": "2s", "cautious": False}
    path, gpus = tmp_path / "p.html", {"gpu": ["h100", "l40s"], "available": {"h100": 1}}
    plan = roofcast.plan("llama-3.1-8b", tp=1, disaggregate=False, report=path, **gpus, **load)
    command = html.unescape(re.search(r"<pre>roofcast (.*?)</pre>", path.read_text())[1])
    assert run(command).out == f"{plan}\n"


@pytest.mark.parametrize(("name", "message"), [("p.pdf", ".html"), ("no/p.html", "no")])
def test_a_bad_name_is_refused_before_the_run(run, tmp_path, name, message):
    outcome = run("simulate example:nothing --report", tmp_path / name)
    assert outcome.status == 2 and message in outcome.err and name in outcome.err
    assert not list(tmp_path.iterdir())
