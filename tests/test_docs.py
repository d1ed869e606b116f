"""Every Python example in the README and the docs runs."""

import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    f"{page.name}:{number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_gives_a_gradient_whose_rows_sum_to_zero(
    name, bundle_folder, tmp_path, monkeypatch
):
    if '"cuda"' in EXAMPLES[name] and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    (tmp_path / "kernels").symlink_to(bundle_folder)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(EXAMPLES[name], names)
    gradient = names["d_logits"]
    assert abs(gradient.sum(-1)).max() < 0.02 * abs(gradient).max()
