"""Every Python example in the README and the docs runs, and every link leads somewhere."""

import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = {
    page.name: examples
    for page in MANUAL
    if (examples := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("page", PAGES)
def test_a_page_runs_and_gives_gradients_whose_rows_sum_to_zero(
    page, bundle_folder, tmp_path, monkeypatch
):
    if '"cuda"' in "".join(PAGES[page]) and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    (tmp_path / "kernels").symlink_to(bundle_folder)
    monkeypatch.chdir(tmp_path)
    names, gradients = {"__name__": "__main__"}, []
    for example in PAGES[page]:
        exec(example, names)
        gradients += [names["d_logits"]] if "d_logits" in names else []
    assert gradients or "logits" not in "".join(PAGES[page])
    assert all(abs(gradient.sum(-1)).max() < 0.02 * abs(gradient).max() for gradient in gradients)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """GitHub names a heading by its words in lower case, without their punctuation."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*MANUAL, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\(([^):]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    assert [link for link in links if not resolves(link)] == []
