"""Runs a stand-in for a model, to see how each module is called and to try replacements on it.

The stand-in has the model's code and settings, but random float32 weights and no hooks. So nothing
of the user's runs or changes, the weights may be sharded or not yet loaded, and a gain that is all
ones hides no mistake.
"""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tvmops.integrations.transformers.attention import Config
from tvmops.integrations.transformers.replacement import Declined, Module, Replacement

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
TOLERANCE = 1e-4  # Of an array's largest element.
_TOKENS = (2, 16)
_PADDING = 3
_TOKEN_IDS = 64  # Those of images and the like come later in a vocabulary.
_SHIFTS = 256  # Weights of one shape are so many shifted views of the same numbers.


def stand_in(model: Module) -> Module:
    numbers: dict[Any, Any] = {}
    made = 0

    def weight(like: Any) -> Any:
        nonlocal made
        shape, count, made = tuple(like.shape), like.numel(), made + 1
        if shape not in numbers:
            bound = (3 / max(shape[-1], 1)) ** 0.5 if len(shape) > 1 else 1.0
            numbers[shape] = torch.empty(count + _SHIFTS).uniform_(-bound, bound)
        return torch.nn.Parameter(numbers[shape][made % _SHIFTS :][:count].view(shape), False)

    return _copied(model, weight).train()


def rehearse(model: Module) -> dict[str, Arguments]:
    """Call a stand-in on padded text, and return the arguments of each module's first call."""
    calls: dict[str, Arguments] = {}

    def record(name: str, _: Module, args: Any, kwargs: Any) -> None:
        if name not in calls:
            calls[name] = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))

    model = _copied(model)
    for name, module in model.named_modules():
        module.register_forward_pre_hook(functools.partial(record, name), with_kwargs=True)
    tokens = torch.randint(min(_TOKEN_IDS, model.config.get_text_config().vocab_size), _TOKENS)
    mask = torch.ones_like(tokens)
    mask[1, :_PADDING] = 0
    given = {"input_ids": tokens, "attention_mask": mask}
    if model.get_output_embeddings() is not None:
        given["labels"] = tokens.masked_fill(mask == 0, -100)
    names = inspect.signature(model.forward).parameters
    given = {name: value for name, value in given.items() if name in names}
    if "use_cache" in names or any(p.kind is p.VAR_KEYWORD for p in names.values()):
        given["use_cache"] = False  # A cache would grow with each trial.
    with torch.no_grad():
        model(**given)
    return calls


def confirm(scope: Module, path: str, replacement: Replacement, call: Arguments) -> None:
    """Run `scope` with and without the replacement at `path`, and raise unless the two agree."""
    for scale in replacement.scales:
        plain, patched = _copied(scope), _copied(scope)
        replacement.install(patched.get_submodule(path))
        theirs, _ = _outcome(plain, path, call, scale)
        ours, output = _outcome(patched, path, call, scale)
        replacement.inspect(output)
        if not kernels_in(ours[0]):
            raise Declined(replacement.unused)
        if len(ours) != len(theirs) or not all(map(_agree, ours, theirs)):
            raise Declined("its formula is not one of ours")


def _outcome(scope: Module, path: str, call: Arguments, scale: float) -> tuple[list[Any], Any]:
    """Return a call's first result with its gradients, and its whole output."""
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, call)
    leaves = [x.mul_(scale) for x in _floats((args, kwargs))[:1]]
    # A whole model is tried for its head, so its other layers need no backward pass.
    owner = scope.get_submodule(path) if leaves else scope.get_output_embeddings()
    for name, weight in list(owner.named_parameters(recurse=False)):
        leaves.append(torch.nn.Parameter(weight))
        owner.register_parameter(name, leaves[-1])
    for leaf in leaves:
        leaf.requires_grad_()
    torch.default_generator.manual_seed(0)  # Both runs get the same dropout and upstream.
    output = scope(*args, **kwargs)
    if not (results := _floats(output)):
        raise Declined("it gives no floats to compare")
    result = results[0]  # A patched model has no logits, and a layer no weights.
    gradients = torch.autograd.grad(result, leaves, torch.randn(result.shape), allow_unused=True)
    return [result, *(g for g in gradients if g is not None)], output


def _floats(tree: Any) -> list[Any]:
    return [x for x in tree_leaves(tree) if torch.is_tensor(x) and x.is_floating_point()]


def _agree(ours: Any, theirs: Any) -> bool:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    return bool(torch.dist(ours, theirs, torch.inf) <= TOLERANCE * theirs.norm(torch.inf))


def kernels_in(result: Any) -> int:
    """Count the calls of our operators that made a tensor."""
    pending, seen = [result.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return sum(node.name().startswith("Tvmops") for node in seen)


def _copied(model: Module, weight: Callable[[Any], Any] = lambda own: own) -> Module:
    """Copy the tree of modules without its hooks and replacements."""

    @functools.cache
    def copy(module: Any) -> Any:
        new = object.__new__(type(module))
        state = vars(new)
        state |= {k: OrderedDict() if _is_hooks(k, v) else v for k, v in vars(module).items()}
        for name in "forward", "_tvmops", "_compiled_call_impl":
            state.pop(name, None)
        if state.get("gradient_checkpointing"):  # It would hide which kernels ran.
            state["gradient_checkpointing"] = False
        if isinstance(state.get("config"), Config):
            state["config"] = state["config"].shared
        for name, convert in ("_modules", copy), ("_parameters", weight), ("_buffers", _buffer):
            state[name] = {k: v if v is None else convert(v) for k, v in state[name].items()}
        return new

    return copy(model)


def _is_hooks(name: str, value: Any) -> bool:
    return name.startswith("_") and "hooks" in name and isinstance(value, dict)


def _buffer(own: Any) -> Any:
    dtype = torch.float32 if own.is_floating_point() else own.dtype
    return torch.ones(own.shape, dtype=dtype) if own.is_meta else own.to("cpu", dtype, copy=True)
