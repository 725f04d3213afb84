"""`use_bounded_loss`, against each model's own loss."""

import copy
import pickle

import pytest
import torch
import transformers
from helpers import Watch, from_the_hub, near

import manyheads as mh
from manyheads.huggingface import use_bounded_loss

SIZES = {"vocab_size": 300, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}
DECODER = {"intermediate_size": 16, "num_key_value_heads": 2, "head_dim": 8}
FAMILIES = {
    "llama": DECODER,
    "qwen2": DECODER,
    "qwen3": DECODER,
    "gemma2": DECODER | {"final_logit_softcapping": 1.5},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "cohere": DECODER,
    "granite": DECODER | {"logits_scaling": 4.0},
    "phi": DECODER,
    "mixtral": DECODER | {"output_router_logits": True, "router_aux_loss_coef": 0.5},
}


def tiny(family="llama", **settings):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    torch.nn.init.normal_(model.get_output_embeddings().weight)
    return model


def batch(rows=4, length=20):
    tokens = torch.randint(1, 300, (rows, length))
    return {"input_ids": tokens, "labels": tokens.masked_fill(torch.rand(rows, length) < 0.4, -100)}


def assert_same_step(model, twin, **inputs):
    expected, output = model(**inputs), twin(**inputs)
    assert output.logits is None
    near(output.loss, expected.loss, 1e-5)
    for loss in (expected.loss, output.loss):
        loss.backward()
    for one, other in zip(model.parameters(), twin.parameters(), strict=True):
        assert one.grad is other.grad is None or (other.grad - one.grad).norm() < 1e-4 * one.grad.norm() + 1e-6


@pytest.mark.parametrize("budget", [None, 10_000])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_and_its_gradients_are_the_models_own(family, budget):
    model, inputs = tiny(family), batch()
    twin = use_bounded_loss(copy.deepcopy(model), budget)
    assert_same_step(model, twin, **inputs)
    assert_same_step(model, twin, **inputs, num_items_in_batch=torch.tensor(100))
    assert_same_step(model, twin, **inputs, shift_labels=inputs["labels"])
    near(twin(inputs["input_ids"]).logits, model(inputs["input_ids"]).logits, 0)


BART = {"encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
OTHER_KINDS = {
    "t5": ("Seq2SeqLM", {"d_ff": 16, "d_kv": 8, "decoder_start_token_id": 0}),
    "bart": ("Seq2SeqLM", BART),
    "bart's decoder": ("CausalLM", BART),
    "bert": ("MaskedLM", {"intermediate_size": 16}),
    "roberta": ("MaskedLM", {"intermediate_size": 16}),
    "esm": ("MaskedLM", {"intermediate_size": 16, "mask_token_id": 1}),  # whose bias is trained, and starts at 0
    "modernbert": ("MaskedLM", {"intermediate_size": 16, "sparse_prediction": True}),
}


def of_another_kind(name):
    kind, settings = OTHER_KINDS[name]
    config = transformers.AutoConfig.for_model(name.partition("'")[0], **SIZES | settings)
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(config).eval()
    if name == "bart":
        model.final_logits_bias.normal_()
    return model


@pytest.mark.parametrize("budget", [None, 10_000])
@pytest.mark.parametrize("name", OTHER_KINDS)
def test_encoder_decoders_and_masked_models(name, budget):
    model = of_another_kind(name)
    assert_same_step(model, use_bounded_loss(copy.deepcopy(model), budget), **batch())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_bias_behind_an_adapted_layer():
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    model = peft.get_peft_model(of_another_kind("bart"), settings)
    assert_same_step(model, use_bounded_loss(copy.deepcopy(model), 10_000), **batch())


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_compiled_model(name):
    torch.compiler.reset()
    model = tiny() if name == "llama" else of_another_kind(name)
    twin = torch.compile(use_bounded_loss(copy.deepcopy(model), 10_000), backend="aot_eager")
    assert_same_step(model, twin, **batch())


def test_a_real_encoder_decoder():
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(from_the_hub("google-t5/t5-small")).eval()
    inputs = batch(2)
    near(use_bounded_loss(copy.deepcopy(model), 2**22)(**inputs).loss, model(**inputs).loss, 1e-4)


def test_no_table_of_logits_is_made():
    model = use_bounded_loss(tiny("gemma2", vocab_size=5000), 2**19)
    with Watch() as watch:
        model(**batch(8, 30)).loss.backward()
    assert 4 * watch.largest <= 2**19


def test_generating_saving_and_copying_are_as_before(tmp_path):
    model, prompt = tiny("gemma2").eval(), batch()["input_ids"][:1]
    state = torch.get_rng_state()
    twin = use_bounded_loss(use_bounded_loss(copy.deepcopy(model)), 5000)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(*(one.generate(prompt, max_new_tokens=5, do_sample=False) for one in (model, twin)))
    for name, one in (("plain", model), ("bounded", twin)):
        one.save_pretrained(tmp_path / name)
    for file in (tmp_path / "plain").iterdir():
        assert file.read_bytes() == (tmp_path / "bounded" / file.name).read_bytes()
    for other in (copy.deepcopy(twin), pickle.loads(pickle.dumps(twin))):
        model.zero_grad()
        assert_same_step(model, other, **batch())
    assert twin(prompt, labels=prompt, return_dict=False)[1] is None


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize(
    "adapted",
    [
        {},
        {"target_modules": ["q_proj", "lm_head"]},
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [5, 6]},
    ],
)
def test_lora_before_or_after(is_first, adapted):
    def with_lora(model):
        torch.manual_seed(1)
        peft = pytest.importorskip("peft")
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **adapted))

    model = tiny("gemma2", tie_word_embeddings="trainable_token_indices" in adapted)
    twin = copy.deepcopy(model)
    twin = with_lora(use_bounded_loss(twin, 10_000)) if is_first else use_bounded_loss(with_lora(twin), 10_000)
    assert_same_step(with_lora(model), twin, **batch())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_trainer_with_gradient_accumulation_ends_at_the_same_weights(tmp_path):
    model, rows = tiny("gemma2"), [{name: row[0] for name, row in batch(1).items()} for _ in range(16)]
    twin, losses = use_bounded_loss(copy.deepcopy(model), 10_000), []
    for one in (model, twin):
        steps = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "gradient_checkpointing": True}
        arguments = transformers.TrainingArguments(tmp_path, optim="sgd", learning_rate=0.5, use_cpu=True, **steps)
        trainer = transformers.Trainer(one, arguments, train_dataset=rows, eval_dataset=rows)
        losses.append([trainer.train().training_loss, trainer.evaluate()["eval_loss"]])
    near(*losses, 1e-4)
    for one, other in zip(model.parameters(), twin.parameters(), strict=True):
        near(other, one, 1e-4)


class Shifted(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        logits = self.lm_head(self.model(input_ids).last_hidden_state)
        logits[..., 7] = -100
        return (self.loss_function(logits, labels, self.config.vocab_size), logits)


class Reversed(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        logits = self.lm_head(self.model(input_ids).last_hidden_state).flip(1)
        return (self.loss_function(logits, labels, self.config.vocab_size), logits)


class LearntScale(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        logits = self.lm_head(self.model(input_ids).last_hidden_state) * self.model.norm.weight[0]
        return (self.loss_function(logits, labels, self.config.vocab_size), logits)


def test_what_cannot_be_reproduced_is_refused_and_left_as_it_was():
    custom = tiny()
    custom.loss_function = lambda logits, **_: logits.mean()
    bamba = {"mamba_n_heads": 2, "mamba_d_state": 4, "z_loss_coefficient": 0.1, "attn_layer_indices": [0], **DECODER}
    for model, message in [
        (Shifted(tiny().config), "more than a scale and a soft-cap"),
        (tiny("bamba", **bamba), "adds a term"),
        (Reversed(tiny().config), "more than a scale"),
        (LearntScale(tiny().config), "more than a scale"),
        (custom, "does not hand its logits"),
        (tiny().model, "no linear output layer"),
        (torch.nn.Linear(2, 2), "no linear output layer"),
    ]:
        kind = type(model)
        with pytest.raises(mh.InputError, match=message):
            use_bounded_loss(model)
        assert type(model) is kind


def test_a_model_on_the_meta_device_is_checked_at_its_first_call():
    with torch.device("meta"):
        model = use_bounded_loss(Shifted(tiny().config))
    with pytest.raises(mh.InputError, match="more than a scale"):
        model.to_empty(device="cpu")(**batch())


def test_the_check_leaves_no_trace():
    model, calls = tiny("big_bird", is_decoder=True, intermediate_size=16, block_size=2, num_random_blocks=1), []
    model.bert.register_forward_hook(lambda *_: calls.append(1))
    assert (use_bounded_loss(model).bert.attention_type, calls) == ("block_sparse", [])


def test_a_real_model():
    model = transformers.AutoModelForCausalLM.from_pretrained(from_the_hub("distilbert/distilgpt2")).eval()
    inputs, wide, twin = batch(2), copy.deepcopy(model).double(), use_bounded_loss(copy.deepcopy(model), 2**22)
    # The model's own loss is in float32 even for weights in float64.
    logits = wide(inputs["input_ids"]).logits[:, :-1].mT
    losses = [
        torch.nn.functional.cross_entropy(logits, inputs["labels"][:, 1:]),
        model(**inputs).loss,
        twin(**inputs).loss,
    ]
    near(losses[2], losses[0], 1e-4)
    weights = (one.transformer.wpe.weight for one in (wide, model, twin))
    exact, own, ours = (torch.autograd.grad(*pair)[0] for pair in zip(losses, weights, strict=True))
    assert (ours - exact).norm() < 2 * (own - exact).norm()
