"""PEFT's LoRA, with PEFT's own numbers as the measure."""

import copy
import functools
import pickle

import peft
import pytest
import torch
from peft.tuners.lora import layer as peft_layer
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import opforge
from opforge.models.projections import lora, lora_mlp, sums
from support.gpus import is_hopper
from support.models import batch, compare, gradients, step, tiny

QUERIES = "model.layers.0.self_attn.q_proj"


def adapted(model, **options):
    torch.manual_seed(0)
    usual = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(**usual | options))


def pair(*args, when="after", settings=(), **options):
    """A stock model and an accelerated one, with adapters added before or after; and the report."""
    stock, fast = (tiny(*args, **dict(settings)) for _ in range(2))
    report = opforge.accelerate(fast) if when == "after" else None
    stock, fast = adapted(stock, **options), adapted(fast, **options)
    return stock, fast, report or opforge.accelerate(fast.get_base_model())


def train_both(stock, fast, device="cpu", **options):
    compare(lambda model: step(model, batch(device) | options), stock, fast)


def own_calls(run):
    """How many times PEFT's own code ran an adapter, which it does by calling A."""
    seen = []
    hook = torch.nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m))
    with hook:
        run()
    return sum(getattr(module, "out_features", None) == 4 for module in seen)


def fused(report):
    return [name for name, used in report.replaced.items() if used == ("lora",)]


@pytest.mark.parametrize(
    ("family", "when", "count"),
    [
        ("llama", "before", 14),
        ("llama", "after", 14),
        ("qwen2", "after", 14),
        ("gemma3_text", "after", 14),
        ("phi3", "after", 8),
    ],
)
def test_adapters_are_fused_and_give_the_same_gradients(family, when, count, device):
    stock, fast, report = pair(family, device, when=when)
    train_both(stock, fast, device)
    assert own_calls(lambda: stock(**batch(device))) == count
    assert own_calls(lambda: step(fast, batch(device))) == 0
    assert len(fused(report)) == count
    assert not [name for name in report.left | report.bypassed if "proj" in name]
    report.undo()
    assert own_calls(lambda: fast(**batch(device))) == count


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "v_proj"]},
        {"target_modules": ["up_proj"], "modules_to_save": ["down_proj"]},
        {"rank_pattern": {"k_proj": 3}, "alpha_pattern": {"v_proj": 1}, "use_rslora": True},
        {"bias": "all", "settings": {"attention_bias": True, "mlp_bias": True}},
        {"lora_dropout": 0.3},
    ],
    ids=lambda options: next(iter(options)),
)
def test_settings(options):
    stock, fast, _ = pair(**options)
    train_both(stock, fast)
    assert own_calls(lambda: step(fast, batch())) == 0


def test_dropout_draws_as_peft_does_and_not_in_evaluation():
    stock, fast, _ = pair(lora_dropout=0.3)
    after = [(step(model, batch()), torch.rand(3))[1] for model in (stock, fast)]
    assert torch.equal(*after)
    assert fast(**batch()).loss != fast(**batch()).loss
    train_both(stock.eval(), fast.eval())


def test_dropouts_gradient_is_that_of_the_mask_that_the_forward_pass_drew(device):
    mlp = pair("llama", device, lora_dropout=0.5)[1].get_base_model().model.layers[0].mlp
    x, direction = torch.randn(2, 9, 32, device=device).unbind()

    def total(rows):
        torch.manual_seed(1)
        return mlp(rows).sum()

    [grad] = torch.autograd.grad(total(x.requires_grad_()), x)
    slope = (total(x + 1e-2 * direction) - total(x - 1e-2 * direction)) / 2e-2
    assert_close((grad * direction).sum(), slope, rtol=1e-2, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    stock, fast, _ = pair(lora_dropout=0.2)
    fast.enable_input_require_grads()
    fast.gradient_checkpointing_enable({"use_reentrant": reentrant})
    train_both(stock, fast, use_cache=False)


def test_reentrant_checkpointing_draws_the_same_masks_when_only_some_siblings_are_fused():
    model = pair(lora_dropout=0.3)[1]
    model.get_base_model().model.layers[0].self_attn.k_proj.register_forward_hook(lambda *_: None)
    inputs = batch() | {"use_cache": False}
    expected = step(model, inputs)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    assert_close(step(model, inputs), expected)


def test_an_adapter_is_grouped_with_its_siblings_with_and_without_gradients(monkeypatch):
    groups, each = [], sums.each
    monkeypatch.setattr(sums, "each", lambda *args: groups.append(len(args[0])) or each(*args))
    model = pair(target_modules=["q_proj"])[1]

    with torch.no_grad():
        model(**batch())

    assert groups == [3, 3]


def test_a_checkpoint_that_starts_after_the_norm_and_whose_input_is_offloaded():
    models = pair()[:2]
    for model in models:
        layer = model.get_base_model().model.layers[1]
        layer.mlp, layer.self_attn = map(checkpoint_wrapper, (layer.mlp, layer.self_attn))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        train_both(*models, use_cache=False)


def test_selective_checkpointing_that_keeps_the_products():
    products = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, products)
    stock, fast, _ = pair()
    fast.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    train_both(stock, fast, use_cache=False)


def in_bfloat16(model):
    """As PEFT leaves a bfloat16 model: with float32 adapters."""
    for parameter in model.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.bfloat16()
    return model


@pytest.mark.parametrize(
    ("base", "autocast"), [(in_bfloat16, True), (in_bfloat16, False), (None, True)]
)
def test_float32_adapters_are_as_accurate_as_with_peft(base, autocast, device):
    stock, fast, report = pair("llama", device)
    exact = step(copy.deepcopy(stock), batch(device))

    def error(model):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = (base(model) if base else model)(**batch(device)).loss
        loss.backward()
        assert {each.dtype for each in gradients(model).values()} == {torch.float32}
        return sum((got - exact[name]).norm() for name, got in gradients(model).items())

    with opforge.trace() as calls:
        assert error(fast) < 1.25 * error(stock)
    assert ("lora_swiglu_backward" in {call.op for call in calls}) == is_hopper(device)
    assert not report.bypassed


@pytest.mark.parametrize(
    "options",
    [{}, {"rank_pattern": {"k_proj": 16}}, {"target_modules": ["q_proj", "v_proj", "up_proj"]}],
)
def test_with_the_operators_of_large_batches(options, device, monkeypatch):
    """A GPU uses them at any size here, and on the CPU their references stand in."""
    monkeypatch.setattr(sums, "MIN_BUSY", 0)
    if device == "cpu":
        monkeypatch.setattr(sums, "tiles_at_once", lambda *_: 1)
        monkeypatch.setattr(lora, "has_kernel", lambda *_: True)
        monkeypatch.setattr(lora_mlp, "has_kernels", lambda *_: True)
    elif not is_hopper():
        pytest.skip("needs a Hopper GPU")
    stock, fast, _ = pair("llama", device, r=8, **options)
    exact = step(copy.deepcopy(stock), batch(device))

    def errors(model):
        in_bfloat16(model)(**batch(device)).loss.backward()
        return torch.stack([(got - exact[name]).norm() for name, got in gradients(model).items()])

    with opforge.trace() as calls:
        assert (errors(fast) < 2 * errors(stock)).all()
    assert {"lora_down", "multi_matmul"} <= {call.op for call in calls}


def test_an_update_too_small_to_change_a_bfloat16_weight_still_changes_the_result(device):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4096, 64, bias=False)).to(device, torch.bfloat16)
    layer = adapted(model, target_modules=["0"], r=1, lora_alpha=1).get_base_model()[0]
    opforge.accelerate(model)
    x = torch.randn(1, 4096, device=device).sign().bfloat16()
    weight, a, b = layer.weight, layer.lora_A.default.weight, layer.lora_B.default.weight
    with torch.no_grad():
        weight.copy_(weight.sign() * 1.5)
        a.copy_(x)
        b.fill_(2**-9)
    assert torch.equal((weight + b @ a).bfloat16(), weight)
    exact = x.double() @ weight.double().T + 8
    assert_close(layer(x), exact.bfloat16(), rtol=2**-7, atol=0)
    assert own_calls(lambda: layer(x)) == 0


class FullSizeWork(TorchDispatchMode):
    """The casts, scalings and sums that give a tensor with a row for each of 33 tokens."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        name = function.overloadpacket.__name__.strip("_")
        if name in ("to_copy", "copy", "clone", "mul", "add") and 33 in out.shape:
            self.seen.append(name)
        return out


def test_no_full_size_cast_scaling_or_sum():
    work = []
    for model in pair()[:2]:
        mlp = in_bfloat16(model).get_base_model().model.layers[0].mlp
        x = torch.randn(33, 32).bfloat16().requires_grad_()
        with FullSizeWork() as mode:
            with torch.autocast("cpu"):
                out = mlp(x)
            out.backward(torch.ones_like(out))
        work.append(mode.seen)
    assert len(work[0]) > 15 and not work[1]


def kept_bytes(model, autocast):
    weights = {each.untyped_storage().data_ptr() for each in model.parameters()}
    kept = {}

    def pack(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    ids = torch.randint(1, 97, (2, 128))
    hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
    with hooks, torch.autocast("cpu", enabled=autocast):
        loss = model(input_ids=ids, labels=ids).loss
    assert loss.requires_grad
    return sum(size for place, size in kept.items() if place not in weights)


@pytest.mark.parametrize(("autocast", "dropout"), [(False, 0.0), (True, 0.0), (False, 0.1)])
def test_at_most_six_tenths_of_the_activations_are_kept(autocast, dropout):
    shape = {"hidden_size": 64, "intermediate_size": 256, "vocab_size": 512}
    models = pair(settings=shape, lora_dropout=dropout)[:2]
    stock, fast = (kept_bytes(in_bfloat16(m) if autocast else m, autocast) for m in models)
    assert fast <= 0.6 * stock


def test_a_norms_output_that_a_hook_edits_is_kept_as_it_then_is():
    models = pair()[:2]
    for model in models:
        norm = model.get_base_model().model.layers[1].input_layernorm
        norm.register_forward_hook(lambda _, inputs, out: out.mul_(2))
    train_both(*models)


def test_disabling_switching_rescaling_merging_and_saving(tmp_path):
    stock, fast, report = pair()
    with fast.disable_adapter():
        assert_close(fast(**batch()).loss, tiny()(**batch()).loss)
    for model in (stock, fast):
        torch.manual_seed(1)
        other = peft.LoraConfig(r=4, target_modules=["k_proj"], init_lora_weights=False)
        model.add_adapter("other", other)
        model.set_adapter("other")
        model.get_base_model().model.layers[0].self_attn.k_proj.scale_layer(3)
    train_both(stock, fast)
    assert own_calls(lambda: fast(**batch())) == 0

    for model in (stock, fast):
        model.set_adapter("default")
    expected = stock(**batch()).loss
    fast.save_pretrained(tmp_path)
    assert_close(peft.PeftModel.from_pretrained(tiny(), tmp_path)(**batch()).loss, expected)
    fast.merge_adapter()
    assert_close(fast(**batch()).loss, expected)
    with fast.disable_adapter():  # PEFT's forward unmerges.
        assert_close(fast(**batch()).loss, tiny()(**batch()).loss)
    train_both(stock, fast)
    assert_close(fast.merge_and_unload()(**batch()).loss, expected)
    assert not fused(report) and not report.left


def test_a_copy_and_a_pickle_stay_fused():
    stock, fast, _ = pair(when="before")
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        train_both(stock, twin)
        assert own_calls(lambda twin=twin: twin(**batch())) == 0
    assert not gradients(fast)


def test_a_batch_that_mixes_adapters():
    names = {"adapter_names": ["default", "__base__", "default"]}
    *models, report = pair(when="before")
    assert_close(*(model.eval()(**batch(), **names).logits for model in models))
    assert "ran PEFT's own code" in report.bypassed[QUERIES]


def with_two_adapters(model):
    torch.manual_seed(1)
    model.add_adapter("b", peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "b"])


def hooked(name):
    def change(model):
        layer = model.get_base_model().get_submodule(QUERIES + name)
        layer.register_forward_hook(lambda _, inputs, out: out * 2)

    return change


@pytest.mark.parametrize(
    ("options", "change", "reason"),
    [
        ({"use_dora": True}, None, "it uses PEFT's DoraLinearVariant"),
        ({"lora_bias": True, "settings": {"attention_bias": True}}, None, "or biases"),
        ({}, with_two_adapters, "other than one LoRA adapter"),
        ({}, hooked(""), "it has hooks"),
        ({}, hooked(".base_layer"), "its base layer is not a plain Linear"),
        ({}, hooked(".lora_B.default"), "without hooks"),
        ({}, hooked(".lora_dropout.default"), "has hooks"),
    ],
)
def test_what_is_not_fused_runs_pefts_code_and_the_report_says_why(options, change, reason):
    stock, fast, report = pair(target_modules=["q_proj", "v_proj"], **options)
    fast(**batch())
    for model in (stock, fast) if change else ():
        change(model)
    train_both(stock, fast)
    assert reason in report.left[QUERIES] and QUERIES not in report.replaced
    assert reason in str(report)


LOG = []


def clamped(self, x):
    update = self.lora_B["default"](self.lora_A["default"](self.lora_dropout["default"](x)))
    return self.base_layer(x) + update.clamp(max=0.1) * self.scaling["default"]


def logged(self, x, own=peft_layer.Linear.forward):
    LOG.append(1)
    return own(self, x)


@pytest.mark.parametrize(
    ("name", "patch"),
    [("forward", clamped), ("forward", logged), ("_cast_input_dtype", lambda _, x, dtype: x * 2)],
)
def test_a_patch_of_peft_wins(name, patch, monkeypatch):
    stock, fast, report = pair(when="before")
    fast(**batch())
    monkeypatch.setattr(peft_layer.Linear, name, patch)
    train_both(stock, fast)
    assert own_calls(lambda: fast(**batch())) == 14
    assert not fused(report) and QUERIES in report.left
    monkeypatch.undo()
    assert own_calls(lambda: fast(**batch())) == 0


def test_another_of_pefts_methods():
    config = peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[])
    stock, fast = (peft.get_peft_model(tiny(), config) for _ in range(2))
    report = opforge.accelerate(fast.get_base_model())
    train_both(stock, fast)
    assert report.left[QUERIES] == "it is not LoRA on a torch.nn.Linear"


def test_skip():
    model = tiny()
    report = opforge.accelerate(model, skip="lora")
    model = adapted(model)
    assert own_calls(lambda: model(**batch())) == 14
    assert report.left[QUERIES] == "skip names lora"


def test_float32_adapters_on_float16_run_pefts_code():
    model = adapted(tiny().half())
    report = opforge.accelerate(model.get_base_model())
    assert own_calls(lambda: model(**batch())) == 14
    assert "ran PEFT's own code" in report.bypassed[QUERIES]


def test_an_adapter_added_later_to_a_module_that_is_not_replaced():
    stock, fast, report = pair(target_modules=["lm_head"])
    assert "accelerate again" in report.left["lm_head"]
    assert fused(opforge.accelerate(fast.get_base_model())) == ["lm_head"] == fused(report)
    train_both(stock, fast)


@pytest.fixture(params=["apart", "lora_swiglu"])
def either_mlp(request, monkeypatch):
    """lora_swiglu has kernels only for a GPU, so here its reference stands in."""
    monkeypatch.setattr(lora_mlp, "has_kernels", lambda *_: request.param == "lora_swiglu")
    with opforge.policy(prefer="reference"), opforge.trace() as calls:
        yield
    assert ("lora_swiglu" in {call.op for call in calls}) == (request.param == "lora_swiglu")


def test_an_mlp_with_frozen_biases(either_mlp):
    train_both(*pair(settings={"mlp_bias": True})[:2])


def test_checkpointing_under_autocast_changes_no_gradient(either_mlp):
    model, results = in_bfloat16(pair()[1]), []
    for _ in range(2):
        model.zero_grad()
        with torch.autocast("cpu"):
            loss = model(**batch(), use_cache=False).loss
        loss.backward()
        results.append(gradients(model))
        model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_close(*results, rtol=0, atol=0)


def test_second_derivatives(either_mlp):
    def penalty(model):
        torch.manual_seed(0)
        out = model.get_base_model().model(batch()["input_ids"]).last_hidden_state
        trained = [each for each in model.parameters() if each.requires_grad]
        first = torch.autograd.grad(out[..., 0].sum(), trained, create_graph=True)
        sum(each.square().sum() for each in first).backward()
        return gradients(model)

    models = pair(lora_dropout=0.2, settings={"attn_implementation": "eager"})[:2]
    for model in models:
        model.get_base_model().model.layers[1].eval()
    compare(penalty, *models)


@pytest.mark.slow
def test_torch_compile_makes_one_graph():
    stock, fast, report = pair(when="before", settings={"num_hidden_layers": 1})
    train_both(stock, torch.compile(fast, fullgraph=True, backend="eager"), use_cache=False)
    assert "torch.compile" in report.bypassed[QUERIES]
