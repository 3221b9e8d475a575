"""The examples of the README and the docs run. tests/docs/examples.py says how."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec

import pytest

from tests.docs.examples import ROOT, commands, examples, run_page

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OPTIONAL = ("onnxruntime", "openvino", "rapidocr_onnxruntime", "tokenizers", "torch")


def runnable(page):
    return [example.text for example in examples(page) if not example.needs]


def packages_of(page):
    """The optional ones that its examples name, as a word or in the class of a back end."""
    text = " ".join(runnable(page)).lower()
    return [name for name in OPTIONAL if re.search(rf"\b{name}(backend)?\b", text)]


def run(page):
    """In a process of its own, since an example may define ops or replace modules."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "onnx", run_page.__module__])
    with ProcessPoolExecutor(1, context) as process:
        process.submit(run_page, page).result()


@pytest.mark.parametrize("page", list(filter(runnable, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page):
    if missing := [name for name in packages_of(page) if not find_spec(name)]:
        pytest.skip(f"{missing[0]} is not installed")
    run(page)


def test_a_page_needs_the_package_behind_a_back_end(tmp_path):
    (page := tmp_path / "page.md").write_text("```python\nOpenVinoBackend()\n```\n")
    assert packages_of(page) == ["openvino"]


def test_a_broken_example_fails_at_its_line(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "<!-- needs: gpu -->\n```python\n1 / 0\n```\n```sh\nfusewright run absent.onnx\n```\n"
    )
    with pytest.raises(AssertionError, match=r"page\.md:6: `run absent\.onnx` exits with 2"):
        run(page)


def test_commands_are_found_wherever_they_stand():
    text = (
        "pip install . && A=1 bin/fusewright run \\\n 'a b'  # c\npython -m fusewright scan && ls"
    )
    assert commands(text) == [({"A": "1"}, ["run", "a b"]), ({}, ["scan"])]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "benchmarks/README.md"], ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall("(?m)^#+ (.*)", target.read_text(encoding="utf-8").lower())
            assert anchor in [re.sub(r"[^\w -]", "", it).replace(" ", "-") for it in headings]
