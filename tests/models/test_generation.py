"""The fused decoder gives what the stock loop gives."""

import copy
import threading

import pytest
import tokenizers
import torch
import transformers
from torch.testing import assert_close

import opforge
from opforge.models.generation import decoder, prompt, workspace
from support.docs import fences
from support.generation import FUSED, Rivals, assert_same_cache, cache_of, forced_logits
from support.models import VOCABULARY, tiny

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

EVERYTHING = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


@pytest.fixture(scope="module")
def tokenizer():
    words = {f"w{number}.": number for number in range(VOCABULARY - 1)} | {"abcdef": VOCABULARY - 1}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0."))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="w0.")


@pytest.fixture(params=["short", "long"])
def any_prompt(request, monkeypatch):
    """Has a prompt run as a short one, in the decoder, and then as a long one, in the model."""
    if request.param == "long":
        monkeypatch.setattr(prompt, "_MOST_SCORES", 0)


@pytest.mark.parametrize(("length", "in_the_model"), [(40, False), (300, True)])
def test_only_a_long_prompt_runs_the_models_own_layers(length, in_the_model, device):
    rivals = Rivals("llama", device)
    ids = torch.arange(length, device=device)[None] % VOCABULARY
    with opforge.trace() as calls:
        rivals.agree(input_ids=ids, attention_mask=torch.ones_like(ids), **EVERYTHING)
    assert ("swiglu" in {call.op for call in calls}) == in_the_model


@pytest.mark.usefixtures("any_prompt")
@pytest.mark.parametrize("family", FUSED)
def test_greedy_tokens_logits_and_cache_are_the_stock_models(family, device):
    rivals = Rivals(family, device)
    rivals.agree()
    rivals.agree(**EVERYTHING)
    rivals.agree(input_ids=rivals.inputs["input_ids"][:1, :1], attention_mask=None)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_logits_in_16_bits_are_as_close_to_float32_as_the_stock_models(family, dtype, device):
    rivals = Rivals(family, device)
    ids = torch.randint(VOCABULARY, (40,), generator=torch.Generator().manual_seed(0)).to(device)
    stock, fast = (model.to(dtype) for model in rivals)
    exact = forced_logits(copy.deepcopy(stock).float(), ids)
    theirs, ours = ((forced_logits(model, ids) - exact).norm() for model in (stock, fast))
    rivals.assert_path()
    assert 0 < ours <= 1.2 * theirs


@pytest.mark.usefixtures("any_prompt")
@pytest.mark.parametrize("length", [40, 300])
def test_a_16_bit_prompt_on_a_cpu_without_instructions_for_it(length, monkeypatch):
    monkeypatch.setattr(prompt, "has_tuned_gemm", lambda dtype: False)
    rivals = Rivals("qwen2")
    ids = torch.randint(1, VOCABULARY, (2, length), generator=torch.Generator().manual_seed(0))
    stock, fast = (model.bfloat16() for model in rivals)
    exact = copy.deepcopy(stock).float()(ids).logits[:, -1]
    options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    theirs, ours = ((m.generate(ids, **options).logits[0] - exact).norm() for m in (stock, fast))
    rivals.assert_path()
    assert 0 < ours <= 1.5 * theirs


def test_rows_end_at_any_of_several_tokens_and_are_padded(device):
    rivals = Rivals("llama", device)
    free = rivals.agree()[:, 11:]
    ends = [free[0, 2].item(), free[1, 4].item(), free[2, 6].item()]
    output = rivals.agree(eos_token_id=ends, pad_token_id=5, **EVERYTHING)
    assert output.sequences.shape[1] <= 11 + 7
    assert output.sequences[0, -1] == 5
    for minimum in ({"min_new_tokens": 5}, {"min_length": 16}, {"min_new_tokens": 3}):
        longer = rivals.agree(eos_token_id=[*ends, 5000], **minimum)
        assert longer[0, 13] != ends[0]
    assert rivals.agree(eos_token_id=free[:, 0].tolist(), **EVERYTHING).sequences.shape[1] == 12


def test_a_repetition_penalty_counts_the_prompt_and_new_tokens(device):
    rivals = Rivals("llama", device)
    assert not torch.equal(rivals.agree(repetition_penalty=1.8), rivals.agree())
    rivals.agree(repetition_penalty=0.5)
    partial = transformers.RepetitionPenaltyLogitsProcessor(3.0, prompt_ignore_length=8)
    rivals.agree(logits_processor=[partial])


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 1},
        {"max_new_tokens": None, "max_length": 15},
        {"no_repeat_ngram_size": 1, "repetition_penalty": 1.3, "bad_words_ids": [[7], [9, 3]]},
        {"suppress_tokens": list(range(50)), "forced_eos_token_id": 60},
        {"prefill_chunk_size": 4},
        {"cache_implementation": "static", "disable_compile": True},
        {"cache_implementation": "static", "disable_compile": True, **EVERYTHING},
        {"position_ids": torch.arange(11).clamp(min=4)[None] - 4},
        {"position_ids": torch.tensor([[0, 1, 2, 3, 4, 5, 6, 0, 1, 2, 3]])},
        {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
    ],
    ids=lambda options: ",".join(options),
)
def test_other_options(options, device):
    moved = {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}
    Rivals("qwen2", device).agree(**moved)


def test_a_prompt_of_embeddings(device):
    rivals = Rivals("llama", device)
    embeddings = rivals.stock.get_input_embeddings()(rivals.inputs.pop("input_ids"))
    assert rivals.agree(inputs_embeds=embeddings).shape == (3, 12)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.7, "top_k": 0},
        {"top_k": 6},
        {"top_k": 0, "top_p": 0.7, "temperature": 1.3},
        {"top_k": 0, "min_p": 0.15, "repetition_penalty": 1.5},
        {"top_k": 20, "typical_p": 0.8},
    ],
    ids=lambda options: ",".join(options),
)
def test_samples_follow_the_stock_distribution(options, device):
    """The first token is forced, so that the second comes from the decoder's own logits."""
    rivals, draws = Rivals("llama", device), 3000
    rivals.inputs = {"input_ids": torch.tensor([[1]], device=device)}
    options = options | {"do_sample": True, "max_new_tokens": 2, "forced_bos_token_id": 8}
    expected = draws * rivals.generate(rivals.stock, **options, **EVERYTHING).scores[1][0].softmax(
        0
    )
    torch.manual_seed(0)
    drawn = rivals.generate(rivals.fast, **options, num_return_sequences=draws)[:, -1]
    rivals.assert_path()
    counts = drawn.bincount(minlength=VOCABULARY)
    assert not counts[expected == 0].any()
    common = expected >= 5
    terms = (counts - expected)[common] ** 2 / expected[common]
    assert len(terms) > 2
    # The chance of a larger chi-square.
    assert torch.special.gammaincc(torch.tensor((len(terms) - 1) / 2), terms.sum().cpu() / 2) > 1e-4


def test_a_seed_repeats_a_sample_whatever_else_is_asked_for(device):
    rivals = Rivals("llama", device)

    def sample(seed, **options):
        torch.manual_seed(seed)
        return rivals.generate(rivals.fast, do_sample=True, top_p=0.9, temperature=1.2, **options)

    first = sample(1)
    assert torch.equal(sample(1), first)
    assert not torch.equal(sample(2), first)
    assert torch.equal(sample(1, max_new_tokens=5), first[:, :16])
    assert torch.equal(sample(1, **EVERYTHING).sequences, first)
    rivals.assert_path()


class Recorder:
    def __init__(self):
        self.events = []

    def put(self, tokens):
        self.events.append((tokens.device.type, tokens.dtype, tokens.tolist()))

    def end(self):
        self.events.append("end")


def test_a_streamer_gets_each_token_before_the_next_is_chosen_and_is_ended(device):
    rivals, events = Rivals("llama", device), []
    end = rivals.agree()[:, 15].tolist()
    for model in rivals:
        streamer = Recorder()

        def note(ids, scores, streamer=streamer):
            streamer.events.append("choosing")
            return scores

        rivals.generate(model, streamer=streamer, logits_processor=[note], eos_token_id=end)
        events.append(streamer.events)
    rivals.assert_path()
    assert events[1] == events[0]
    assert events[1][-1] == "end"


def test_an_iterator_streamer_in_another_thread(tokenizer, device):
    rivals, texts = Rivals("llama", device), []
    ids = rivals.inputs["input_ids"][:1]
    for model in rivals:
        streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=600)
        options = {"streamer": streamer, "max_new_tokens": 6}
        thread = threading.Thread(target=model.generate, args=(ids,), kwargs=options)
        thread.start()
        texts.append(list(streamer))
        thread.join()
    rivals.assert_path()
    assert texts[1] == texts[0]


def test_stop_strings(tokenizer, device):
    rivals = Rivals("llama", device)
    stops = tokenizer.convert_ids_to_tokens(rivals.agree()[:, 14].tolist())
    assert rivals.agree(stop_strings=stops, tokenizer=tokenizer).shape[1] <= 15


@pytest.mark.parametrize("eos_token_id", [None, 96])
def test_users_processors_and_criteria_see_what_they_would(eos_token_id, device):
    rivals, seen = Rivals("llama", device), []

    def favour_the_length(ids, scores):
        seen.append((ids, scores.clone()))
        scores[:, ids.shape[1]] += 2
        return scores

    def one_row_at_a_time(ids, scores, **_):
        seen.append(ids)
        return torch.arange(3, device=device) + 14 == ids.shape[1]

    options = {"logits_processor": [favour_the_length], "stopping_criteria": [one_row_at_a_time]}
    assert rivals.agree(**options, eos_token_id=eos_token_id).shape[1] == 16
    half = len(seen) // 2
    assert_close(seen[half:], seen[:half], rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2"])
@pytest.mark.parametrize("kind", ["dynamic", "unconfigured", "static", "returned"])
def test_a_cache_carries_a_conversation_over_turns(family, kind, device, any_prompt):
    rivals, results = Rivals(family, device), []
    for model in rivals:
        cache = {
            "dynamic": transformers.DynamicCache(config=model.config),
            "unconfigured": transformers.DynamicCache(),
            "static": transformers.StaticCache(model.config, max_cache_len=40),
            "returned": None,
        }[kind]
        ids, mask = rivals.inputs.values()
        for turn in range(3):
            only_new = turn == 2
            output = model.generate(
                ids[:, -3:] if only_new else ids,
                attention_mask=mask,
                past_key_values=cache,
                max_new_tokens=4 + turn,
                return_dict_in_generate=kind == "returned",
                disable_compile=True,
            )
            if kind == "returned":
                output, cache = output.sequences, cache_of(output)
            ids = torch.cat([output, ids[:, :2]], dim=1)
            mask = torch.cat([mask, torch.ones_like(output[:, : 6 + turn])], dim=1)
            if model is rivals.fast:
                rivals.assert_path()
        results.append((ids, cache))
    assert torch.equal(results[1][0], results[0][0])
    assert_same_cache(results[1][1], results[0][1])


def test_a_returned_cache_outlives_the_next_call(device):
    rivals = Rivals("mistral", device)
    cache = cache_of(rivals.agree(return_dict_in_generate=True))
    before = copy.deepcopy(cache)
    rivals.agree(input_ids=rivals.inputs["input_ids"].flip(1))
    assert_same_cache(cache, before)


def test_the_cache_grows_as_tokens_come(device, monkeypatch):
    monkeypatch.setattr(decoder, "ROOM_AHEAD", 4)
    monkeypatch.setattr(workspace, "_SMALLEST_CAPACITY", 4)
    rivals = Rivals("qwen2", device)
    rivals.agree(max_new_tokens=25, **EVERYTHING)
    rivals.agree(max_new_tokens=40)


def test_a_generous_limit_takes_no_memory(device):
    rivals = Rivals("llama", device)
    rivals.agree(max_new_tokens=10**12, eos_token_id=rivals.agree()[:, 14].tolist())


def test_a_pipeline(tokenizer, device):
    rivals = Rivals("llama", device)
    expected, got = (
        transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device=device)(
            "w4. w9. w30.", max_new_tokens=6, do_sample=False
        )
        for model in rivals
    )
    rivals.assert_path()
    assert got == expected


def test_a_model_inside_a_wrapper():
    model = tiny().eval()
    report = opforge.accelerate(torch.nn.ModuleDict({"inner": model}))
    assert report.generation is None
    model.generate(max_new_tokens=2)
    assert report.generation.path == "fused"


def test_the_manuals_examples(capsys):
    scope = {}
    for info, body in fences("docs/generation.md"):
        if info == ["python"]:
            exec(body, scope)
        elif info == ["text"]:
            assert capsys.readouterr().out == body
    assert "report" in scope
