"""Every built-in and example operator, as a command names it."""

import re
from pathlib import Path

from tvmops.ops import BUILT_IN

EXAMPLES = {
    name: f"{path}:{name}"
    for path in sorted((Path(__file__).parents[1] / "examples").glob("*.py"))
    for name in re.findall(r"^@tvmops\.operator\(.*\ndef (\w+)", path.read_text(), re.MULTILINE)
}
# These take seconds to compile for each set of gradients, so the shared bundle leaves them out.
_DEAR = ("causal_attention", "conv2d", "gated_mlp", "int8_linear", "linear_gelu")
PRODUCTS = [EXAMPLES.pop(name) for name in _DEAR]
CHAINS = ["attention", "linear_distillation", "linear_log_probs"]
# A bundle has one operator of a name, so an example stands for its built-in namesake.
EVERY = [*(name for name in BUILT_IN if name not in (*CHAINS, *EXAMPLES)), *EXAMPLES.values()]
