"""An export's functions as their callers see them, and the header that declares them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tvmops.codegen.jobs import Job
from tvmops.errors import InvalidArgumentError
from tvmops.runtime.signature import Input, Option, Signature
from tvmops.runtime.variant import Variant

FIRST_LINE = "/* Written by `tvmops export`. */\n"
COMMON = ("last_error", "set_stream", "set_num_threads")
_TAKEN = (*COMMON, "run", "amx", "thread_1", "thread_count_1")  # Each after "tvmops_".
_C_TYPES = {"float": "double ", "int": "int64_t ", "axis": "int64_t ", "bool": "int "}
# Keywords of C and C++, and the macros in lower case that compilers and their headers define.
_RESERVED = re.compile(
    "alignas|alignof|and|and_eq|asm|assert|auto|bitand|bitor|bool|break|case|catch|char|class|"
    "co_.*|compl|complex|concept|const|const_cast|consteval|constexpr|constinit|continue|decltype|"
    "default|delete|do|double|dynamic_cast|else|enum|errno|explicit|export|extern|false|float|for|"
    "friend|goto|if|imaginary|inline|int|linux|long|mutable|namespace|new|noexcept|noreturn|not|"
    "not_eq|nullptr|operator|or|or_eq|private|protected|public|register|reinterpret_cast|requires|"
    "restrict|return|short|signed|sizeof|static|static_.*|stderr|stdin|stdout|struct|switch|"
    "template|this|thread_local|throw|true|try|typedef|typeid|typename|typeof.*|union|unix|"
    "unsigned|using|virtual|void|volatile|while|xor|xor_eq|.*_t"
)
_HEADER = """#pragma once
#include <dlpack/dlpack.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef TVMOPS_COMMON
#define TVMOPS_COMMON
/* An operator returns 0, or one of these. It has then written no result. */
enum { TVMOPS_INVALID_ARGUMENT = 1, TVMOPS_UNAVAILABLE = 2, TVMOPS_OUT_OF_MEMORY = 3 };

/* The message of this thread's last failure. */
const char *tvmops_last_error(void);
/* The cudaStream_t for this thread's later calls. At first it is NULL, the default stream. */
void tvmops_set_stream(void *stream);
/* The most threads that a call on the CPU may use, or 0 for the default. */
void tvmops_set_num_threads(int count);
#endif
DECLARATIONS
#ifdef __cplusplus
}
#endif
"""


@dataclass(frozen=True)
class Entry:
    """An operator's value, or its gradients, with the kernels that compute it."""

    signature: Signature
    differentiates: bool
    kernels: Sequence[tuple[Job, Variant]]

    @property
    def name(self) -> str:
        return self.signature.name + "_grad" * self.differentiates

    @property
    def is_tuple(self) -> bool:
        return self.kernels[0][1].spec.is_tuple

    @property
    def options(self) -> list[Option]:
        return [option for option in self.signature.options if not option.is_choice]

    @property
    def results(self) -> list[str]:
        """Their names, or their upstreams'."""
        stem, count = (
            "upstream" if self.differentiates else "result",
            len(self.kernels[0][1].spec.results),
        )
        return [f"{stem}{number}" for number in range(count)] if self.is_tuple else [stem]

    def gradient(self, spec: Input) -> str | None:
        return f"d_{spec.name}" if self.differentiates and spec.differentiable else None

    @property
    def parameters(self) -> list[tuple[str, str]]:
        """Each one's type in C, and its name."""
        inputs, read, written = self.signature.inputs, "const DLTensor *", "DLTensor *"
        return [
            *((read, spec.name) for spec in inputs),
            *((_c_type(option), option.name) for option in self.options),
            *((read if self.differentiates else written, name) for name in self.results),
            *((written, name) for name in map(self.gradient, inputs) if name),
        ]

    @property
    def usage(self) -> str:
        return f"{self.name}({', '.join(name for _, name in self.parameters)})"


def _c_type(option: Option) -> str:
    plain = _C_TYPES.get(option.kind, "const char *")
    return f"const {plain}*" if option.optional else plain


def check_names(names: Sequence[str]) -> None:
    for name in names:
        if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name):
            problem = "is made of ASCII letters, digits and underscores"
        elif name in _TAKEN or name in (f"{other}_grad" for other in names):
            problem = "no other function of the library has"
        else:
            continue
        raise InvalidArgumentError(
            f"{name}: an exported operator needs a name that {problem}. Rename its function."
        )


def entries(jobs: Sequence[Job]) -> list[Entry]:
    found: list[Entry] = []
    for name in dict.fromkeys(job.name for job in jobs):
        kernels = [(job, job.served) for job in jobs if job.name == name]
        if len({(len(own.spec.results), own.spec.is_tuple) for _, own in kernels}) > 1:
            raise InvalidArgumentError(
                f"{name}: the number of its results depends on the call, but an exported function "
                "has one list of parameters. Declare an operator for each case."
            )
        for differentiates in False, True:
            if own := [pair for pair in kernels if bool(pair[1].gradients) == differentiates]:
                found.append(Entry(kernels[0][0].operator._signature, differentiates, own))
    return found


def header(all_entries: Sequence[Entry]) -> str:
    declarations = "".join(f"\n{_comment(e)}\n{_prototype(e)}\n" for e in all_entries)
    return FIRST_LINE + _HEADER.replace("DECLARATIONS", declarations)


def _prototype(entry: Entry) -> str:
    names = [name for _, name in entry.parameters]

    def spelled(name: str) -> str:
        plain = re.fullmatch("[a-z][a-z0-9_]*", name) and not _RESERVED.fullmatch(name)
        return name if plain and names.count(name) == 1 else f"/* {name} */"

    parameters = ",\n    ".join(kind + spelled(name) for kind, name in entry.parameters)
    return f"int tvmops_{entry.name}(\n    {parameters});"


def _comment(entry: Entry) -> str:
    signature, variants = entry.signature, [variant for _, variant in entry.kernels]
    if entry.differentiates:
        absent = "adds nothing" if entry.is_tuple else "stands for ones"
        return f"/* A NULL upstream {absent}. Pass NULL for a gradient that is not wanted. */"
    lines = signature.doc.strip().splitlines()[:1]
    for spec in signature.inputs:
        types = dict.fromkeys(dict(variant.types).get(spec.name) for variant in variants)
        shape = "any shape" if signature.broadcasts else f"[{' '.join(spec.axes)}]"
        shape += f" ([{' '.join(spec.axes[:-1])}] for integers)" * (spec.kind == "labels")
        held = [*filter(None, types), *["NULL"] * spec.optional]
        lines.append(f"{spec.name}: {shape}, {' or '.join(held)}")
    for option in entry.options:
        default = "required" if option.required else f"{option.default!r} by default"
        lines.append(f"{option.name}: {default} in Python" + ", NULL for None" * option.optional)
    lines += [f"{name}: fixed at {value!r}" for name, value in variants[0].choices]
    # A user's text can neither end the comment, nor join its line to the next.
    safe = (re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", line) for line in lines)
    printable = ("".join(c if c.isprintable() else " " for c in line) for line in safe)
    return "/* " + "\n * ".join(line.rstrip("\\ ") for line in printable) + " */"
