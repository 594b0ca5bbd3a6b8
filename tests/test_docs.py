"""The examples, and the code in the README and the docs, run as they are written."""

import re

import pytest

from tests.test_imports import ROOT, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The others have tests of their own, beside the features that they show.
EXAMPLES = ["demo.py", "dit_block.py", "finetune_patched.py", "fp8_block.py"]


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if samples(page)], ids=lambda page: page.name)
def test_a_pages_samples_run_in_order(page, tmp_path):
    script = tmp_path / "samples.py"
    script.write_text(
        f"import os; os.chdir({str(tmp_path)!r})\n" + "\n".join(samples(page)) + "\nprint('done')"
    )
    assert python(script).endswith("done\n")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, device):
    no_gpu = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    report = python(ROOT / "examples" / name, **no_gpu if device == "cpu" else {})
    assert report.strip()
    if name == "demo.py":
        assert "the same bits from the same inputs: True" in report
        assert float(re.search(r"trained parameters: (\S+)", report)[1]) < 1e-4
    if name == "dit_block.py":
        first, *_, last = ([float(loss) for loss in line.split()[1:]] for line in report.splitlines()[1:])
        assert max(last) < min(first) / 2 and last[0] == pytest.approx(last[1], rel=0.05)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
