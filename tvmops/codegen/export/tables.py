"""Writes an export's operators as the C data of `tables.h`, and the entries that use it."""

import math
from collections.abc import Iterable, Sequence

from tvmops.codegen.c_source import arguments, expression, number, string
from tvmops.codegen.export.interface import Entry
from tvmops.codegen.jobs import Job
from tvmops.runtime.call_spec import Bound, ResultSpec
from tvmops.runtime.cuda.gpu import PORTABLE, capability_of
from tvmops.runtime.dtypes import item_size
from tvmops.runtime.formulas import Formula, names_in
from tvmops.runtime.parameters import Parameter
from tvmops.runtime.processor import X86_LEVELS
from tvmops.runtime.signature import UPSTREAM, Input, Option, Signature
from tvmops.runtime.variant import Variant

_VALUES = {"float": "real", "int": "integer", "axis": "integer", "bool": "truth"}


def _fields(**values: object) -> str:
    written = (f".{n} = {int(v) if isinstance(v, bool) else v}" for n, v in values.items())
    return f"{{{', '.join(written)}}}"


def _type(name: str | None) -> str:
    return (name or "absent").upper()


def _place(items: Sequence[Input | Option], name: str | None) -> int:
    return next((place for place, item in enumerate(items) if item.name == name), -1)


class Tables:
    """Collects definitions, of which equal ones are written once. `levels` are the best first."""

    def __init__(self, levels: Sequence[str]) -> None:
        self._levels, self._names = levels, dict[str, str]()
        self.lines: list[str] = []

    def define(self, before: str, after: str) -> str:
        """Return the name that stands between the two parts of a definition."""
        if (key := f"{before} {after}") not in self._names:
            self._names[key] = f"t{len(self._names)}"
            self.lines.append(f"static {before} {self._names[key]}{after}")
        return self._names[key]

    def array(self, kind: str, items: Iterable[object]) -> str:
        written = [str(int(item) if isinstance(item, bool) else item) for item in items]
        return self.define(f"{kind} const", f"[] = {{{', '.join(written)}}};") if written else "0"

    def device_code(self, file: str, names: Sequence[str]) -> str:
        """`file` is a fatbin on the include path."""
        label = f"image{len(self.lines)}"
        assembly = f'.pushsection .rodata\n.balign 64\n{label}: .incbin "{file}"\n.popsection'
        self.lines.append(f"__asm__({string(assembly)});")
        self.lines.append(f'extern const char {label}[] __attribute__((visibility("hidden")));')
        kernels = self.array("const char*", map(string, names))
        return "&" + self.define("DeviceCode", f" = {{{label}, {len(names)}, {kernels}}};")

    def add_targets(self, fills: dict[str, str]) -> None:
        ranks = {level: len(X86_LEVELS) - place for place, level in enumerate(X86_LEVELS)}
        targets = (
            _fields(
                name=string(level),
                level=-1 if level.startswith(PORTABLE) else ranks.get(level, 1),
                chip=capability_of(level) or 0,
                fill=fills.get(level, 0),
            )
            for level in self._levels
        )
        body = f"return *count = {len(self._levels)}, {self.array('Target', targets)};"
        self.lines.append(f"static const Target* targets(int* count) {{ {body} }}")

    def add_entry(self, entry: Entry, code: dict[Job, str]) -> None:
        """`code` has the `device_code` of each job for CUDA."""
        signature, options = entry.signature, entry.options
        ordered = sorted(entry.kernels, key=lambda pair: (not pair[1].tuning, pair[1].generality))
        kernels = [
            _fields(
                target=self._levels.index(job.level),
                variant=self._variant(entry, variant),
                entry=job.symbol,
                code=code.get(job, 0),
            )
            for job, variant in ordered
        ]
        axes = (
            f"{{{string(axis.lstrip('*'))}, {int('*' in axis)}, {axis if axis.isdigit() else -1}}}"
            for axis in signature.axes
        )
        kinds = [option.kind for option in options]
        table = _fields(
            name=string(entry.name),
            usage=string(entry.usage),
            differentiates=entry.differentiates,
            broadcasts=signature.broadcasts,
            is_tuple=entry.is_tuple,
            is_like_leader=signature.result == signature.leader.axes,
            leader=signature.inputs.index(signature.leader),
            reduction=kinds.index("reduction") if signature.is_loss else -1,
            class_axis=kinds.index("axis") if signature.has_axis else -1,
            ignore_index=_place(options, "ignore_index"),
            input_count=len(signature.inputs),
            option_count=len(options),
            result_count=len(entry.results),
            gradient_count=sum(bool(entry.gradient(spec)) for spec in signature.inputs),
            axis_count=len(signature.axes),
            kernel_count=len(kernels),
            inputs=self.array("Input", (self._input(entry, spec) for spec in signature.inputs)),
            options=self.array("Option", (_option(options, option) for option in options)),
            result_names=self.array("const char*", map(string, entry.results)),
            axes=self.array("Axis", axes),
            kernels=self.array("Kernel", kernels),
        )
        self.lines += _functions(entry, self.array("Entry", [table]))

    def _input(self, entry: Entry, spec: Input) -> str:
        return _fields(
            name=string(spec.name),
            gradient_name=string(entry.gradient(spec)),
            shape_string=string(" ".join(spec.axes)),
            kind=f"HOLDS_{spec.kind.upper()}",
            neutral=(spec.neutral or "no_neutral").upper(),
            optional=spec.optional,
            loose=spec.loose,
            probabilities=spec.probabilities,
            rank=len(spec.axes),
            axes=self.array("int", map(entry.signature.axes.index, spec.axes)),
        )

    def _variant(self, entry: Entry, variant: Variant) -> str:
        signature, spec, inputs = entry.signature, variant.spec, entry.signature.inputs
        formulas = [_bytes(residual) for residual in spec.residuals]
        places = {parameter.name: place for place, parameter in enumerate(variant.parameters)}

        def kept(formula: Formula) -> int:
            formulas.append(formula)
            return len(formulas) - 1

        def axis(size: Formula) -> int:
            return signature.axes.index(size) if size in signature.axes else ~kept(size)

        def result(own: ResultSpec) -> str:
            return _fields(
                type=_type(own.dtype),
                upstream_type=_type(variant.upstream_type(own)),
                rank=len(own.axes),
                axes=self.array("int", map(axis, own.axes)),
                overwrites=self.array("bool", (each.name in own.overwrites for each in inputs)),
            )

        def requirement(formula: Formula, **text: str) -> str:
            used = sorted({places[name] for name in names_in(formula)})
            listed = self.array("int", used)
            return _fields(formula=kept(formula), count=len(used), parameters=listed, **text)

        def bound(own: Bound) -> str:
            target = string(None if own.target.startswith(UPSTREAM) else own.target)
            source = _place(inputs, own.source)
            return _fields(target=target, axis=axis(own.axis), source=source, direct=own.direct)

        tests = [
            requirement(r.test, message=string(r.message.rstrip("."))) for r in spec.requirements
        ]
        tests += [requirement(extent.size, stage=string(extent.stage)) for extent in spec.extents]
        masks = (sum(1 << _place(inputs, name) for name in held) for held in variant.pattern)
        table = _fields(
            types=self.array("Type", (_type(dict(variant.types).get(s.name)) for s in inputs)),
            given=self.array("bool", (option.name in variant.given for option in entry.options)),
            gradients=self.array("bool", (each.name in variant.gradients for each in inputs)),
            pattern_length=len(variant.pattern),
            pattern=self.array("uint64_t", masks),
            tuning=self.array("Tuning", _tuning(variant)),
            parameter_count=len(variant.parameters),
            parameters=self.array("Parameter", (_parameter(entry, p) for p in variant.parameters)),
            requirement_count=len(tests),
            requirements=self.array("Requirement", tests),
            results=self.array("Result", map(result, spec.results)),
            bounds=self.array("Bound", map(bound, spec.bounds)),
            formula_count=len(formulas),
            formulas=self.define("void", _evaluation(signature, variant, formulas)),
        )
        return self.array("Variant", [table])


def _bytes(array: ResultSpec) -> Formula:
    total: Formula = item_size(array.dtype)
    for size in array.axes:
        total = ["min", ["mul", total, size], 2**63 - 1]
    return total


def _evaluation(signature: Signature, variant: Variant, formulas: Sequence[Formula]) -> str:
    names = arguments(signature, variant)
    values = (expression(formula, names, "__int128").text for formula in formulas)
    body = "".join(f"\n  values[{place}] = {text};" for place, text in enumerate(values))
    return f"(const Word* a, __int128* values) {{{body}\n}}"


def _option(options: Sequence[Option], option: Option) -> str:
    unset = option.unset or 0
    return _fields(
        name=string(option.name),
        kind=f"IS_{option.kind.upper()}",
        optional=option.optional,
        is_switch=option.is_switch,
        unset=f"{{.{'f' if option.kind == 'float' else 'i'} = {number(unset)}}}",
        low=number(-math.inf if option.low is None else option.low),
        high=number(math.inf if option.high is None else option.high),
        at_most=_place(options, option.at_most),
    )


def _parameter(entry: Entry, parameter: Parameter) -> str:
    owners = entry.options if parameter.role == "option" else entry.signature.inputs
    is_size = parameter.role == "size"
    of = entry.signature.axes.index(parameter.of) if is_size else _place(owners, parameter.of)
    return f"{{OF_{parameter.role.upper()}, {of}, {parameter.number}}}"


def _tuning(variant: Variant) -> list[str]:
    if not (own := variant.tuning):
        return []
    classes = -1 if own.classes is None else own.classes
    numbers = capability_of(own.target) or 0, *own.rows, classes, own.strided
    return [f"{{{', '.join(number(min(n, 2**63 - 1)) for n in numbers)}}}"]


def _functions(entry: Entry, table: str) -> list[str]:
    """Return the entry for C, and the one for TVM."""
    kinds, first = [kind for kind, _ in entry.parameters], len(entry.signature.inputs)
    tensors = [f"p{place}" for place, kind in enumerate(kinds) if "DLTensor" in kind]
    values = []
    for place, option in enumerate(entry.options, first):
        wrap, name = _VALUES.get(option.kind, "words"), f"p{place}"
        values.append(
            f"{name} ? {wrap}(*{name}) : (Value){{NONE}}" if option.optional else f"{wrap}({name})"
        )
    parameters = ", ".join(f"{kind}p{place}" for place, kind in enumerate(kinds))
    return [
        f"int tvmops_{entry.name}({parameters}) {{",
        f"  const DLTensor* tensors[] = {{{', '.join(tensors)}}};",
        f"  const Value values[] = {{{', '.join([*values, '{NONE}'])}}};",
        f"  return invoke({table}, tensors, values, own_stream);",
        "}",
        f"int __tvm_ffi_{entry.name}(void* self, const TVMFFIAny* given, int32_t count, "
        f"TVMFFIAny* result) {{ return invoke_for_ffi({table}, given, count, result); }}",
    ]
