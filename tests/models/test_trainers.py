"""Real trainers, with the stock model's numbers as the measure."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

import opforge
from support.models import VOCABULARY, batch, compare, operators_of, pair, step, tiny

LAYERS = {"rms_norm", "add_rms_norm", "rope", "swiglu"}
ROWS = torch.randint(3, VOCABULARY, (8, 9), generator=torch.Generator().manual_seed(0)).tolist()


def settings(folder, **others):
    return {
        "output_dir": str(folder),
        "max_steps": 3,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "optim": "sgd",
        "learning_rate": 0.05,
        "bf16": False,
        "use_cpu": True,
        "logging_steps": 1,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
    } | others


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", bos_token="w1", eos_token="w2"
    )


def plain(model, folder, **others):
    # Batches with different numbers of labels, so that their weighting matters.
    data = [{"input_ids": row, "labels": [-100] * i + row[i:]} for i, row in enumerate(ROWS)]
    arguments = transformers.TrainingArguments(**settings(folder, **others))
    return transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)


def sft(model, folder, peft_config=None, ours=False, **others):
    import datasets
    import trl

    import opforge.trl

    # One token repeats. Rows and prompts differ in length.
    rows = [(row[:3] + [5] * 6)[: 9 - i % 3] for i, row in enumerate(ROWS)]
    masks = [[int(at > i % 4) for at in range(len(row))] for i, row in enumerate(rows)]
    data = datasets.Dataset.from_dict({"input_ids": rows, "completion_mask": masks})
    arguments = trl.SFTConfig(**settings(folder, completion_only_loss=True, **others))
    trainer = opforge.trl.SFTTrainer if ours and "forward" in vars(model) else trl.SFTTrainer
    options = {"processing_class": tokenizer(), "peft_config": peft_config and peft_config()}
    return trainer(model, arguments, train_dataset=data, eval_dataset=data, **options)


def dpo(model, folder):
    import datasets
    import trl

    parts = {"prompt": slice(3), "chosen": slice(3, 6), "rejected": slice(6, 9)}
    text = {k: ["".join(f" w{i}" for i in row[cut]) for row in ROWS] for k, cut in parts.items()}
    return trl.DPOTrainer(
        model,
        ref_model=copy.deepcopy(model),
        args=trl.DPOConfig(**settings(folder)),
        train_dataset=datasets.Dataset.from_dict(text),
        processing_class=tokenizer(),
    )


def lora():
    import peft

    torch.manual_seed(0)
    return peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)


def trained(make, model, folder, **others):
    """What the trainer logged, how the weights moved, and the operators that ran."""
    trainer = make(model, folder, **others)
    before = copy.deepcopy(trainer.model.state_dict())
    with opforge.trace() as calls:
        trainer.train()
    timed = ("runtime", "second", "time", "flos")
    logged = [
        {name: value for name, value in row.items() if not any(word in name for word in timed)}
        for row in trainer.state.log_history
    ]
    moved = [(each - before[name]).flatten() for name, each in trainer.model.state_dict().items()]
    return logged, torch.cat(moved), {call.op for call in calls}


def train_both(make, folder, tolerance=1e-3, family="llama", **others):
    stock, fast = tiny(family), tiny(family)
    report = opforge.accelerate(fast)
    expected, expected_move, _ = trained(make, stock, folder, **others)
    logged, move, ran = trained(make, fast, folder, **others)
    assert_close(logged, expected, rtol=tolerance, atol=tolerance)
    if make is sft and family == "gemma3_text":  # With tied weights, it predicts a repeat.
        assert any(row.get("mean_token_accuracy") for row in logged)
    assert (move - expected_move).norm() < tolerance * expected_move.norm()
    assert ran >= LAYERS - {"swiglu"} and ran & {"swiglu", "geglu"}
    return fast, report, ran


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_trainer(family, tmp_path):
    fast, report, ran = train_both(plain, tmp_path, family=family, eval_strategy="epoch")
    assert ran >= {name for used in report.replaced.values() for name in used}
    assert "linear_cross_entropy" in ran
    assert not report.left and not report.bypassed
    report.undo()
    assert not operators_of(fast)


@pytest.mark.filterwarnings("error:opforge")
def test_trainer_with_mixed_precision_and_checkpointing(tmp_path):
    options = {"bf16": True, "gradient_checkpointing": True}
    fast, report, ran = train_both(plain, tmp_path, tolerance=0.05, **options)
    assert "linear_cross_entropy" in ran and "" in report.replaced
    report.undo()
    assert not operators_of(fast)


def test_trainer_with_label_smoothing_gets_its_logits(tmp_path):
    _, report, _ = train_both(plain, tmp_path, label_smoothing_factor=0.1)
    assert list(report.bypassed) == [""]


@pytest.mark.slow
@pytest.mark.parametrize("make", [sft, dpo])
def test_trl_computes_its_own_loss_and_the_report_says_so(make, tmp_path):
    fast, report, ran = train_both(make, tmp_path)
    assert "linear_cross_entropy" not in ran
    assert list(report.bypassed) == [""]
    report.undo()
    assert not operators_of(fast.train())


@pytest.mark.slow
def test_trl_with_lora(tmp_path):
    _, _, ran = train_both(sft, tmp_path, peft_config=lora, ours=True)
    assert "linear_log_probs" in ran


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma3_text", {"eval_strategy": "epoch"}),
        ("mixtral", {"router_aux_loss_coef": 0.5}),
        ("llama", {"loss_type": "dft", "bf16": True, "tolerance": 0.05}),
    ],
)
def test_our_sft_trainer_logs_what_trl_logs(family, options, tmp_path):
    _, report, ran = train_both(sft, tmp_path, family=family, ours=True, **options)
    assert "linear_log_probs" in ran and not report.bypassed


@pytest.mark.slow
@pytest.mark.filterwarnings("error:opforge")
def test_our_sft_trainer_leaves_a_head_with_hooks_to_trl(tmp_path):
    trainer = sft(model := pair()[1], tmp_path, ours=True, max_steps=1)
    model.lm_head.register_forward_hook(lambda *_: None)
    with opforge.trace() as calls:
        trainer.train()
    assert calls and "linear_log_probs" not in {call.op for call in calls}


@pytest.mark.slow
def test_our_sft_trainer_says_what_model_it_needs():
    import opforge.trl

    for model in (tiny(), "a/name"):
        with pytest.raises(opforge.Error, match=r"call opforge.accelerate\(model\) before"):
            opforge.trl.SFTTrainer(model)


@pytest.mark.parametrize("when", ["before", "after"])
def test_peft_adapters(when):
    import peft

    stock, fast = pair() if when == "after" else (tiny(), tiny())
    stock, fast = (peft.get_peft_model(model, lora()) for model in (stock, fast))
    if when == "before":
        opforge.accelerate(fast)
    compare(lambda model: step(model, batch()), stock, fast)
    assert operators_of(fast) == LAYERS | {"linear_cross_entropy"}
    with fast.disable_adapter():
        assert_close(fast(**batch()).loss, tiny()(**batch()).loss)
    assert_close(fast.merge_and_unload()(**batch()).loss, stock(**batch()).loss)


def test_an_adapter_on_the_head_is_trained():
    import peft

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, target_modules=["lm_head"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    stock, fast = map(adapted, pair())
    compare(lambda model: step(model, batch()), stock, fast)
    assert operators_of(fast) == LAYERS
