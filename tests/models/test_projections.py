"""Linear layers that read one input run together, and nothing can tell but the profile."""

import importlib.util
import inspect

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import opforge
from opforge.runtime import registry
from support.models import batch, compare, gradients, pair, step


class Attention(torch.nn.Module):
    """It branches on a shape, so it cannot be traced."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.q, self.k, self.v = (torch.nn.Linear(8, 8) for _ in range(3))

    def forward(self, x, between=lambda x: x):
        q = self.q(x)
        same = between(x)
        k = self.k(x)
        v = self.v(x)
        if x.shape[0] > 0 and same is x:
            tables = torch.ones(2, 1, x.shape[2], 8, dtype=x.dtype)
            q, k = apply_rotary_pos_emb(q, k, *tables)
        return q, k, v


def attentions(cls=Attention):
    stock, fast = cls(), cls()
    assert opforge.accelerate(fast).replaced == {"": ("rope",)}
    return stock, fast


def rows():
    return torch.randn(1, 2, 3, 8, generator=torch.Generator().manual_seed(0)).requires_grad_()


def nodes_that_read(x, outs):
    pending, seen = [out.grad_fn for out in outs], set()
    while pending:
        if (node := pending.pop()) and node not in seen:
            seen.add(node)
            pending += [each for each, _ in node.next_functions]
    edges = (each for node in seen for each, _ in node.next_functions)
    return sum(getattr(each, "variable", None) is x for each in edges)


def test_the_inputs_gradient_is_one_tensor_and_not_a_sum_of_several():
    x = rows()
    assert [nodes_that_read(x, each(x)) for each in attentions()] == [3, 1]
    x = torch.randn(5, 32, requires_grad=True)
    assert [nodes_that_read(x, [model.model.layers[0].mlp(x)]) for model in pair()] == [2, 1]


def test_the_residuals_gradient_is_added_by_the_norms_kernel():
    x, tables = torch.randn(1, 5, 32, requires_grad=True), torch.randn(2, 1, 5, 16).unbind()
    outs = [model.model.layers[0](x, position_embeddings=tables) for model in pair()]
    assert [nodes_that_read(x, [out]) for out in outs] == [3, 1]


def edited(x):
    with torch.no_grad():
        return x.mul_(2)


def test_an_input_that_is_edited_between_two_layers():
    assert_close(*(each(rows(), edited) for each in attentions()))


def test_a_result_that_is_edited_in_place_or_not_used():
    results = []
    for module in attentions():
        v = module(x := rows())[2]
        v.clamp_(min=0).sum().backward()
        results.append(gradients(module) | {"x": x.grad})
    assert results[1].keys() == {"v.weight", "v.bias", "x"}
    assert_close(*results)


@pytest.mark.parametrize("name", ["self_attn.q_proj", "self_attn.k_proj", "mlp.up_proj"])
def test_a_layer_with_a_hook_is_called(name):
    models = pair()
    for model in models:
        layer = model.model.layers[0].get_submodule(name)
        layer.register_forward_hook(lambda _, inputs, out: out * 2)
    compare(lambda model: step(model, batch()), *models)


def test_source_that_was_edited_after_its_import_is_not_used(tmp_path):
    head = (
        "import torch\nfrom transformers.models.llama.modeling_llama import apply_rotary_pos_emb\n"
    )
    file, source = tmp_path / "attention.py", head + inspect.getsource(Attention)
    file.write_text(source)
    spec = importlib.util.spec_from_file_location("attention", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    file.write_text(source.replace("self.v(x)", "self.k(x)"))
    assert_close(*(each(rows()) for each in attentions(module.Attention)))


def test_checkpointing_repeats_no_more_products_than_with_the_stock_model():
    flops = []
    for model in pair():
        x = torch.randn(5, 32, requires_grad=True)
        mlp = model.model.layers[0].mlp
        with FlopCounterMode(display=False) as counter:
            checkpoint(mlp, x, use_reentrant=False).sum().backward()
        flops.append(counter.get_total_flops() / (2 * 5 * 32 * 48))
    assert flops == [11, 11]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_compiled_autograd_after_an_eager_forward_pass(checkpointed):
    def differentiate(model):
        x = torch.linspace(-1, 1, 160).view(5, 32).requires_grad_()
        layer = model.model.layers[0]
        rows = layer.post_attention_layernorm(x)
        out = checkpoint(layer.mlp, rows, use_reentrant=False) if checkpointed else layer.mlp(rows)
        with torch._dynamo.config.patch(compiled_autograd=True):
            torch.compile(
                lambda: out.square().sum().backward(), backend=record, disable=model is not fast
            )()
        return {"x": x.grad} | gradients(model)

    def record(graph, inputs):
        graphs.append(graph)
        return graph

    graphs, (stock, fast) = [], pair()
    compare(differentiate, stock, fast)
    assert any("pow" in graph.code for graph in graphs[1:])  # That is square's derivative.


def test_second_derivatives():
    def penalty(model):
        out = model.model(batch()["input_ids"]).last_hidden_state
        trained = list(model.model.parameters())
        first = torch.autograd.grad(out[..., 0].sum(), trained, create_graph=True)
        sum(each.square().sum() for each in first).backward()
        return gradients(model)

    with opforge.policy(prefer="reference"):
        compare(penalty, *pair(attn_implementation="eager", mlp_bias=True, num_hidden_layers=1))


def test_a_plugin_for_swiglus_backward_pass_is_used(monkeypatch):
    reference = registry.library()["swiglu_backward"].reference()
    mlp = pair()[1].model.layers[0].mlp
    monkeypatch.setattr(registry, "additions", [])
    opforge.register("swiglu_backward", "vendor.mine", reference, platform="cpu")
    with opforge.trace() as calls:
        mlp(torch.randn(5, 32)).sum().backward()
    assert ("swiglu_backward", "vendor.mine") in {(call.op, call.impl) for call in calls}
