"""What the decoder keeps between calls never shows in a result, and is freed."""

import copy
import gc
import inspect
import io
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opforge
from opforge.models.generation.workspace import Workspace
from support import REPOSITORY, python
from support.generation import Rivals, prompts

LOGITS = {"return_dict_in_generate": True, "output_logits": True}
IN_PYTHON = """
    import sys
    sys.path.insert(0, "tests")
    import opforge, torch
    from support.generation import Rivals

    def waiting(q, k_cache, v_cache, starts, slot, scale, window=None, soft_cap=None):
        slot.item()
        with opforge.policy(per_op={"decode_attention": ["vendor"]}):
            return opforge.ops.decode_attention(q, k_cache, v_cache, starts, slot, scale)

    rivals = Rivals("llama", sys.argv[1])
    opforge.register("decode_attention", "portable.waiting", waiting)
    with opforge.policy(per_op={"decode_attention": ["portable.waiting"]}):
        with opforge.trace() as calls:
            rivals.agree()
    print(sum(call.impl == "portable.waiting" for call in calls))
    torch.cuda.empty_cache()
    rivals.agree(do_sample=True, top_k=1)
"""


def workspaces():
    gc.collect()
    return [each for each in gc.get_objects() if type(each) is Workspace]


def scale_in_place(model):
    for parameter in model.parameters():
        parameter.data.mul_(1.1)


def replace_parameters(model):
    state = {name: tensor.flip(0) for name, tensor in model.state_dict().items()}
    model.load_state_dict(state, assign=True)


def move_away_and_back(model):
    model.half().float()


def change_the_rotation(model):
    model.model.rotary_emb.inv_freq.data.mul_(0.5)


def change_a_setting(model):
    model.model.layers[1].self_attn.scaling = 0.5


@pytest.mark.parametrize(
    "change",
    [scale_in_place, replace_parameters, move_away_and_back, change_the_rotation, change_a_setting],
)
def test_a_change_between_calls_is_seen(change, device):
    rivals = Rivals("qwen2", device)
    before = rivals.agree(**LOGITS)
    for model in rivals:
        change(model)
    assert not torch.allclose(rivals.agree(**LOGITS).logits[1], before.logits[1], atol=1e-3)


def test_a_replaced_weight_is_freed(device):
    rivals = Rivals("llama", device)
    rivals.agree()
    old = weakref.ref(rivals.fast.model.layers[0].mlp.up_proj.weight.untyped_storage())
    assert old() is not None
    replace_parameters(rivals.fast)
    gc.collect()
    assert old() is None


def test_a_call_keeps_its_weights_if_the_model_is_moved_meanwhile(device):
    rivals = Rivals("llama", device)

    def move(ids, scores):
        if ids.shape[1] == 15:
            rivals.fast.half()
        return scores

    got = rivals.generate(rivals.fast, logits_processor=[move])
    assert torch.equal(got, rivals.generate(rivals.stock))


def test_a_policy_can_choose_an_implementation_in_python():
    """In another process, since a registration lasts."""
    done = python(IN_PYTHON, "cpu", cwd=REPOSITORY)
    assert done.stdout.split() == ["24"]


def test_calls_of_other_shapes_and_modes_follow_each_other(device):
    rivals = Rivals("qwen2", device)
    ids = rivals.inputs["input_ids"]
    with torch.inference_mode():
        rivals.agree()
    rivals.agree()
    for prompt in (ids[:, :4], ids[:1], ids.repeat(1, 30), ids):
        rivals.agree(input_ids=prompt, attention_mask=None)


def test_threads_generate_at_once(device):
    rivals = Rivals("llama", device)

    def work(model, seed):
        inputs = {name: rows[: 1 + seed % 3] for name, rows in prompts(device, seed).items()}
        return model.generate(**inputs, max_new_tokens=16, do_sample=seed % 2 == 1, top_k=1)

    expected = [work(rivals.stock, seed) for seed in range(9)]
    with ThreadPoolExecutor(3) as pool:
        got = list(pool.map(work, [rivals.fast] * 9, range(9)))
    rivals.assert_path()
    assert all(map(torch.equal, got, expected))
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_a_call_inside_a_call(device):
    rivals = Rivals("llama", device)

    def ask_again(ids, scores, **_):
        rivals.fast.generate(ids.flip(1), max_new_tokens=2)
        return torch.zeros(3, dtype=torch.bool, device=device)

    rivals.agree(stopping_criteria=[ask_again], max_new_tokens=4)


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize(
    ("place", "name", "calls_before"),
    [
        ("cpu", "decode_attention", 0),  # In the rehearsal.
        ("cpu", "sample", 4),
        pytest.param("cuda", "sample", 4, marks=pytest.mark.gpu),
        pytest.param("cuda", "decode_attention", 2, marks=pytest.mark.gpu),  # In the capture.
    ],
)
def test_an_error_in_a_step_leaves_the_model_usable(error, place, name, calls_before, monkeypatch):
    rivals, remaining = Rivals("llama", place), iter(range(calls_before))
    operator = getattr(opforge.ops, name)

    def failing(*args):
        if next(remaining, None) is None:
            raise error
        return operator(*args)

    failing._opforge_binding = operator._opforge_binding
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(opforge.ops, name, failing)
        rivals.generate(rivals.fast)
    rivals.agree()


def test_undo_frees_everything(device):
    before = len(workspaces())
    rivals = Rivals("llama", device, accelerate={"weights": "int8"})
    generate = rivals.fast.generate
    rivals.generate(rivals.fast)
    copies = weakref.ref(generate.engine._copies)
    assert len(workspaces()) == before + 1
    rivals.report.undo()
    assert copies() is None
    assert len(workspaces()) == before
    assert "generate" not in vars(rivals.fast)
    with opforge.trace() as calls:
        assert torch.equal(
            generate(**rivals.inputs, max_new_tokens=12), rivals.generate(rivals.stock)
        )
    assert not calls


def pickled(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_generates_from_its_own_weights(duplicate, device):
    rivals = Rivals("llama", device)
    rivals.agree()
    original = rivals.fast
    rivals.fast, rivals.report = duplicate((rivals.fast, rivals.report))
    scale_in_place(original)
    rivals.agree("beam search", num_beams=2)
    rivals.agree(**LOGITS)
    rivals.report.undo()
    assert "generate" not in vars(rivals.fast)
    assert "generate" in vars(original)


def test_generate_keeps_its_signature():
    stock, fast = Rivals()
    assert inspect.signature(fast.generate) == inspect.signature(stock.generate)
    assert (fast.generate.__name__, fast.generate.__self__) == ("generate", fast)


@pytest.mark.filterwarnings("error")
def test_a_trace_has_every_step_of_every_call_and_nothing_warns(device, caplog):
    rivals = Rivals("llama", device)
    for _ in range(2):
        with opforge.trace() as calls:
            rivals.generate(rivals.fast, max_new_tokens=5, do_sample=True)
        names = [call.op for call in calls]
        assert (names.count("rope_cache"), names.count("sample")) == (2 * 5, 5)
        assert (names.count("decode_attention"), names.count("decode_linear")) == (2 * 5, 7 * 5)
        assert all(call.impl.startswith("vendor.") for call in calls)
    assert not [record for record in caplog.records if record.name == "opforge"]


@pytest.mark.gpu
def test_one_graph_serves_other_prompts_and_settings(monkeypatch):
    rivals, graphs = Rivals("qwen2", "cuda"), []
    make = torch.cuda.CUDAGraph.capture_end
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", lambda g: graphs.append(make(g)))
    rivals.agree()
    rivals.agree(input_ids=rivals.inputs["input_ids"][:, :7], attention_mask=None)
    with torch.cuda.stream(torch.cuda.Stream()):
        rivals.agree(repetition_penalty=1.5, max_new_tokens=30)
    assert len(graphs) == 1


@pytest.mark.gpu
def test_another_thread_can_draw_and_allocate_during_a_capture(monkeypatch):
    rivals, drawn = Rivals("llama", "cuda"), []
    attend = opforge.ops.decode_attention

    def interrupted(*args):
        if torch.cuda.is_current_stream_capturing():
            with ThreadPoolExecutor(1) as pool:
                drawn.append(pool.submit(lambda: torch.rand(2**24, device="cuda").sum().item()))
        return attend(*args)

    interrupted._opforge_binding = attend._opforge_binding
    monkeypatch.setattr(opforge.ops, "decode_attention", interrupted)
    rivals.agree()
    assert len({each.result() for each in drawn}) == 2


@pytest.mark.gpu
def test_an_implementation_that_cannot_be_captured_runs_without_a_graph():
    done = python(IN_PYTHON, "cuda", cwd=REPOSITORY)
    assert done.stdout.split() == ["24"]
    assert done.stderr.count("runs without a CUDA graph") == 1
