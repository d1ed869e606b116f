"""A patched model in the ways that people train one."""

import copy

import peft
import pytest
import torch
import transformers
from ranks import Ranks
from small_models import assert_same_step, batch, small, step, twins
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from tvmops.integrations.transformers import rounding
from tvmops.integrations.transformers.rehearsal import kernels_in
from tvmops.transformers import patch

CAPPED = {"attn_logit_softcapping": None, "final_logit_softcapping": 3.0}


@pytest.mark.parametrize(
    "more",
    [
        {"num_items_in_batch": torch.tensor(77)},
        {"shift_labels": batch(seed=1)["labels"]},
        {"ignore_index": int(batch()["labels"][0, 5])},
        {"logits_to_keep": 7, "labels": batch(length=7)["labels"]},
        {"return_dict": False, "use_cache": True},
    ],
    ids=lambda more: next(iter(more)),
)
def test_the_options_of_a_call(more):
    output = assert_same_step(*twins()[:2], batch() | more)
    assert (output[1] if isinstance(output, tuple) else output.logits) is None


def test_trainer_with_accumulation_and_checkpointing(tmp_path):
    rows = [
        {name: v[0] for name, v in batch(seed=n).items() if name != "use_cache"} for n in range(16)
    ]
    for n, row in enumerate(rows):
        row["labels"][:n] = -100  # A mean of means would then be wrong.
        row["a column that forward does not take"] = "text"
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=20,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        learning_rate=1e-3,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
    )
    losses, outputs = [], []
    for model in twins()[:2]:
        model.register_forward_hook(lambda _, __, output: outputs.append(output))
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train()
        losses.append([entry["loss"] for entry in trainer.state.log_history[:20]])
    assert outputs[-1].logits is None and outputs[0].logits is not None
    assert losses[0][-1] < losses[0][0] - 0.5
    assert_close(losses[1], losses[0], rtol=0, atol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    original, patched, _ = twins(resid_pdrop=0.2, family="phi3")
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert assert_same_step(original, patched, batch("padded")).logits is None


@pytest.mark.parametrize("native", [False, True], ids=["our products", "PyTorch's products"])
@pytest.mark.parametrize("autocast", [False, True], ids=["bfloat16", "autocast"])
def test_16_bits_are_as_near_to_float32_as_without_the_patch(monkeypatch, autocast, native):
    monkeypatch.setattr(rounding, "IS_FASTER", native)
    exact = small("qwen3").bfloat16().float()
    original = copy.deepcopy(exact).to(torch.float32 if autocast else torch.bfloat16)
    patch(patched := copy.deepcopy(original))
    errors, (expected, gradients) = [], step(exact, batch())
    for model in original, patched:
        with torch.autocast("cpu", enabled=autocast):
            output = model(**batch(), output_hidden_states=True)
        output.loss.backward()
        assert output.loss.dtype == torch.float32
        assert output.hidden_states[-1].dtype == original.dtype
        assert_close(output.loss, expected.loss, rtol=5e-3, atol=0)
        found = dict(model.named_parameters())
        errors.append(sum((found[n].grad - g).norm() / g.norm() for n, g in gradients.items()))
    assert output.logits is None and kernels_in(output.loss) == 18
    assert errors[1] < 1.2 * errors[0]


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.thorough)]
)
def test_torch_compile_makes_one_graph(backend):
    original, patched, _ = twins("gemma2", num_hidden_layers=1, **CAPPED)
    graphs = []

    def recording(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    compiled = torch.compile(patched, backend=recording, fullgraph=True)
    for length in 21, 13:
        assert assert_same_step(original, compiled, batch("padded", length)).logits is None
    assert all("tvmops.attention" in g and "tvmops.linear_cross_entropy" in g for g in graphs)


LORAS = {
    "layers": {"target_modules": ["q_proj", "gate_proj", "down_proj"]},
    "the head": {"target_modules": ["q_proj", "lm_head"]},
    "copies of the head and norms": {
        "target_modules": ["q_proj"],
        "modules_to_save": ["lm_head", "input_layernorm"],
    },
}


@pytest.mark.parametrize("first", ["patch", "adapter"])
@pytest.mark.parametrize("where", LORAS)
def test_lora(where, first):
    def adapted(model):
        torch.manual_seed(2)
        return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **LORAS[where]))

    original, model = adapted(small()), small()
    if first == "patch":
        patch(model)
    model = adapted(model)
    if first == "adapter":
        assert ("head and loss" in patch(model).replaced) == (where == "layers")
    output = assert_same_step(original, model, batch())
    assert (output.logits is None) == (where == "layers")
    assert kernels_in(output.loss) > 8


@pytest.mark.parametrize("first", ["patch", "hook"])
@pytest.mark.parametrize("name", ["lm_head", "model.norm", "model.layers.0.mlp.act_fn"])
def test_a_hook_is_never_bypassed(name, first):
    seen = []

    def bend(_, __, result):
        seen.append(type(result))
        return result.sin()

    original, patched = small(), small()
    if first == "patch":
        patch(patched)
    for model in original, patched:
        model.get_submodule(name).register_forward_hook(bend)
        model.get_submodule(name).register_forward_pre_hook(lambda _, args: 2 * args[0])
    if first == "hook":
        assert ("hook" in str(patch(patched))) == (name == "lm_head")
    assert_same_step(original, patched, batch())
    assert seen == [torch.Tensor] * 2


def distributed_step(wrapper, first):
    """Return each rank's loss and whole gradients, without the patch and with it."""
    from torch.distributed.fsdp import fully_shard

    found, given = [], batch("padded", seed=torch.distributed.get_rank())
    for patched in False, True:
        model = small(tie_word_embeddings=wrapper != "FSDP2 with the head apart")
        if patched and first == "patch":
            patch(model)
        if wrapper == "DDP":
            model = torch.nn.parallel.DistributedDataParallel(model)
        else:
            for part in *model.model.layers, *[model.lm_head] * ("apart" in wrapper), model:
                fully_shard(part)
        if patched and first == "wrapper":
            patch(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        step(model, given)
        optimizer.step()
        output, gradients = step(model, given)
        whole = [g if wrapper == "DDP" else g.full_tensor() for g in gradients.values()]
        found.append([output.loss.detach(), *whole])
    return *found, output.logits is None


def test_ddp_and_fsdp2():
    with Ranks(2) as ranks:
        for wrapper in "DDP", "FSDP2", "FSDP2 with the head apart":
            for first in "patch", "wrapper":
                for theirs, ours, is_fused in ranks.run(distributed_step, wrapper, first):
                    assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
                    assert is_fused == ("apart" not in wrapper)


@pytest.mark.parametrize("name", ["mlp.act_fn", "self_attn"])
def test_hooks_that_come_and_go_between_the_passes_of_checkpointing(name):
    original, patched, _ = twins(attention="eager")
    patched.gradient_checkpointing_enable()
    with patched.model.layers[0].get_submodule(name).register_forward_hook(lambda *_: None):
        loss = patched(**batch()).loss
    with torch.no_grad():
        patched(**batch(), output_hidden_states=True)  # This leaves hooks on every layer.
    loss.backward()
    found = {name: weight.grad for name, weight in patched.named_parameters()}
    assert_close(found, step(original, batch())[1], rtol=1e-4, atol=1e-5)
    assert kernels_in(patched(**batch()).loss) == 14


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_mask_of_four_axes_that_hides_whole_rows(attention, dtype):
    mask = torch.ones(2, 1, 21, 21, dtype=torch.bool).tril()
    mask[0, :, :, :5] = False
    mask = mask if dtype == torch.bool else ~mask * torch.finfo(dtype).min
    with sdpa_kernel(SDPBackend.MATH):  # The fused kernel's gradient is wrong in such rows.
        assert_same_step(*twins(attention=attention)[:2], batch() | {"attention_mask": mask})


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_autocast_narrows_a_float_mask_only_for_sdpa(attention):
    original, patched, _ = twins(attention=attention)
    given = batch() | {"attention_mask": torch.full((2, 1, 21, 21), torch.finfo().min).triu()}
    with torch.autocast("cpu"):
        expected, found = (m.model(**given)[0][:, 0] for m in (original, patched))
    assert torch.dist(found, expected) < 0.05 * expected.norm()  # The first row is all hidden.


def test_layers_share_a_float_mask_until_it_is_refilled():
    original, patched, _ = twins(attention="eager")
    mask, saved = torch.empty(2, 1, 21, 21), []
    given = batch() | {"attention_mask": mask}
    for reach in 0, 3:
        mask.fill_(torch.finfo().min).triu_(1 + reach)
        assert_same_step(original, patched, given)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        patched(**given)
    places = [t.data_ptr() for t in saved if t.shape == mask.shape]
    assert len(places) == 2
    assert len(set(places)) == 1
