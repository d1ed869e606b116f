"""Writes a variant's CUDA launches as the C function that bundles, the cache and exports call."""

from tvmops.codegen.c_source import Expression, arguments, expression
from tvmops.runtime.cuda.launches import SHARED_LIMIT, WORKSPACE, Description
from tvmops.runtime.formulas import Formula, value_name
from tvmops.runtime.signature import Signature
from tvmops.runtime.variant import Variant


def launcher(symbol: str, signature: Signature, variant: Variant, launches: Description) -> str:
    """Return a `Launcher`, as `queue.h` declares it."""
    names = arguments(signature, variant)
    names |= {WORKSPACE: Expression("q->workspace"), SHARED_LIMIT: Expression("q->shared_limit")}

    def text(formula: Formula) -> str:
        return expression(formula, names).text

    def word(formula: Formula) -> str:
        value = expression(formula, names)
        return f"{{.{'f' if value.is_float else 'i'} = {value.text}}}"

    lines = ["int64_t blocks;", "int status = 0;"]
    for number, formula in enumerate(launches.values):
        value = expression(formula, names)
        lines.append(f"const {'double' if value.is_float else 'int64_t'} v{number} = {value.text};")
        names[value_name(number)] = Expression(f"v{number}", value.is_float)
    lines.append(f"if (needs) *needs = (Needs){{{text(launches.workspace_bytes)}}};")
    for step in launches.steps:
        wanted = " || ".join(map(text, step.wanted_by)) or "1"
        lines.append(
            f"if (!status && (blocks = {text(step.tasks)}) > 0) status = queue_step(q, needs, "
            f"{launches.kernels.index(step.name)}, blocks, {text(step.threads)}, "
            f"{text(step.shared_bytes)}, !!({wanted}), {len(step.parameters)}, "
            f"(Word[]){{{', '.join(map(word, step.parameters or [0]))}}});"
        )
    body = "\n  ".join([*lines, "return status;"])
    return f"int {symbol}(const Word* a, const Queue* q, Needs* needs) {{\n  {body}\n}}\n"
