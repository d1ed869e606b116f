"""Offers each module of a model to each kind of part, and installs what is confirmed."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
import transformers

from tvmops.errors import InvalidArgumentError
from tvmops.integrations.transformers import activation, attention, head, linear, norm, rotary
from tvmops.integrations.transformers.recomputing import Recomputing
from tvmops.integrations.transformers.rehearsal import Arguments, confirm, rehearse, stand_in
from tvmops.integrations.transformers.replacement import Declined, Module, Replacement, is_hooked
from tvmops.integrations.transformers.report import Report

HEAD, ATTENTION = "head and loss", "attention"
# Each takes a module and its arguments, and returns the replacements that it may be.
PROPOSALS: dict[str, Callable[..., list[Replacement]]] = {
    HEAD: head.proposals,
    ATTENTION: attention.proposals,
    "RoPE": rotary.proposals,
    "norm": norm.proposals,
    "activation": activation.proposals,
    "linear layer": linear.proposals,
}
Verdict = Replacement | str | None  # What to install, why not to, or None for no such part.


def patch(model: Module) -> Report:
    """Make a transformers model train on tvmops' kernels, and return what was replaced and left.

    The head with its loss, attention, RoPE, RMS norms and activations are found by what they
    compute, and each replacement must give the original's values and gradients. Only this instance
    changes, and only in training mode, where a call with labels returns no logits. The model may be
    inside a wrapper, such as PEFT's or DistributedDataParallel.
    """
    if not isinstance(model, torch.nn.Module):
        raise InvalidArgumentError(
            f"patch: model is of type {type(model).__name__}, but must be a torch.nn.Module."
        )
    own = next((m for m in model.modules() if isinstance(m, transformers.PreTrainedModel)), None)
    if own is None:
        return _nothing(model, "it holds no model of transformers")
    if "input_ids" not in inspect.signature(type(own).forward).parameters:
        return _nothing(own, "it is no model of text, since its forward takes no input_ids")
    if devices := {p.device.type for p in own.parameters()} - {"cpu", "meta"}:
        return _nothing(own, f"our kernels have not been measured on {', '.join(sorted(devices))}")
    with _apart():
        try:
            copy = stand_in(own)
            calls = rehearse(copy)
        except Exception as error:
            return _nothing(own, f"a trial call on text failed, with {_described(error)}")
        verdicts = list(_verdicts(own, copy, calls))
    replaced: dict[str, list[str]] = {}
    left: dict[str, dict[str, list[str]]] = {}
    for kind, name, verdict in verdicts:
        if isinstance(verdict, Replacement):
            verdict.install(own.get_submodule(name))
            replaced.setdefault(kind, []).append(name)
        elif verdict:
            left.setdefault(kind, {}).setdefault(verdict, []).append(name)
    body = own.base_model
    if replaced.keys() & {"RoPE", "norm", "activation"} and not getattr(body, "_tvmops", None):
        Recomputing().install(body)
    return Report(type(own).__name__, replaced, left)


def _verdicts(
    model: Module, copy: Module, calls: Mapping[str, Arguments]
) -> Iterator[tuple[str, str, Verdict]]:
    known: dict[Hashable, Verdict] = {}  # A model repeats its layers.
    last = copy.get_output_embeddings()
    layers = [n for n, module in copy.named_modules() if n and n in calls and module is not last]
    likes = {n: (_likeness(copy, n), _likeness(copy, n.rpartition(".")[0])) for n in ["", *layers]}
    for kind in PROPOSALS:
        for name in [""] if kind == HEAD else layers:
            key = kind, likes[name]
            if key not in known:
                known[key] = _verdict(kind, copy, name, calls)
            obstacle = known[key] and _obstacle(kind, model.get_submodule(name))
            yield kind, name, obstacle or known[key]


def _verdict(kind: str, copy: Module, name: str, calls: Mapping[str, Arguments]) -> Verdict:
    reason = None
    try:
        proposals = PROPOSALS[kind](copy.get_submodule(name), *calls[name])
    except Declined as declined:
        return str(declined)
    for replacement in proposals:
        scope = name
        while replacement.needs_parent and (scope == name or scope not in calls):
            scope = scope.rpartition(".")[0]
        path = name.removeprefix(scope).lstrip(".")
        try:
            confirm(copy.get_submodule(scope), path, replacement, calls[scope])
            return replacement
        except Declined as declined:
            reason = str(declined)
        except Exception as error:  # The model's own code may raise anything.
            reason = f"its trial failed, with {_described(error)}"
    return reason


def _obstacle(kind: str, module: Module) -> str | None:
    """Say what the user's module has, and its stand-in lacks, that keeps a replacement idle."""
    last = module.get_output_embeddings() if kind == HEAD else None
    if kind != ATTENTION and any(m is not None and "forward" in vars(m) for m in (module, last)):
        return "another library has replaced its forward. Call patch before that one"
    return "the head has a hook, which must see the logits" if last and is_hooked(last) else None


def _likeness(model: Module, name: str) -> tuple[Any, ...]:
    """Return what two modules share if they differ only in their weights and their layer."""
    module = model.get_submodule(name)
    plain = bool, int, float, str, type(None)
    settings = [(k, v) for k, v in vars(module).items() if type(v) in plain and k != "layer_idx"]
    inside = [type(m) for m in module.children()], [p.shape for p in module.parameters(False)]
    return type(module), id(getattr(module, "config", None)), repr((settings, inside))


@contextlib.contextmanager
def _apart() -> Iterator[None]:
    """Shut out the caller's modes, and leave its random numbers and its terminal alone."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _nothing(model: Module, reason: str) -> Report:
    return Report(type(model).__name__, {}, {"everything": {reason: [""]}})


def _described(error: Any) -> str:
    return f"{type(error).__name__}: " + str(error).partition("\n")[0]
