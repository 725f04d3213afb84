"""A head as the output layer of a tiny Llama, under transformers and PEFT."""

import pytest
import torch
from helpers import near
from torch.nn import functional
from transformers import LlamaConfig, LlamaForCausalLM

import manyheads as mh

TOKENS = torch.arange(24).view(2, 12)


class Llama(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.lm_head = mh.SoftmaxHead(config.hidden_size, config.vocab_size, bias=False, memory_budget=2000)
        self.post_init()

    def set_output_embeddings(self, layer):
        self.lm_head = mh.SoftmaxHead.from_linear(layer, memory_budget=2000)


def config(tied=False):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaConfig(vocab_size=40, tie_word_embeddings=tied, **sizes)


def loss_through(head, model, tokens):
    return head.loss(model.model(tokens).last_hidden_state[:, :-1], tokens[:, 1:])


@pytest.mark.parametrize("tied", [False, True])
def test_from_pretrained_and_save_pretrained(tied, tmp_path):
    plain = LlamaForCausalLM(config(tied)).eval()
    plain.save_pretrained(tmp_path / "plain")
    model, report = Llama.from_pretrained(tmp_path / "plain", output_loading_info=True)
    assert not any(report.values())
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    hidden = model.model(TOKENS).last_hidden_state
    near(model.lm_head.predict_proba(hidden), plain(TOKENS).logits.softmax(-1), 1e-6)
    near(loss_through(model.lm_head, model, TOKENS), plain(TOKENS, labels=TOKENS).loss, 1e-5)
    model.save_pretrained(tmp_path / "again")
    near(LlamaForCausalLM.from_pretrained(tmp_path / "again")(TOKENS).logits, plain(TOKENS).logits, 0)


def test_a_head_that_the_checkpoint_lacks_is_initialised(tmp_path):
    LlamaForCausalLM(config()).model.save_pretrained(tmp_path)
    head = Llama.from_pretrained(tmp_path).lm_head
    assert head.weight.std().item() == pytest.approx(config().initializer_range, rel=0.2)
    assert head.temperature == 1


@pytest.mark.parametrize("tied", [False, True])
def test_resize_token_embeddings(tied):
    model = Llama(config(tied))
    model.resize_token_embeddings(50, mean_resizing=False)
    assert model.lm_head.num_classes == 50
    near(loss_through(model.lm_head, model, TOKENS + 26), model(TOKENS + 26, labels=TOKENS + 26).loss, 1e-5)


def test_a_head_around_an_adapter_is_saved_switched_and_merged_with_it(tmp_path):
    LlamaForCausalLM(config()).save_pretrained(tmp_path / "base")
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=2, target_modules=["lm_head"], init_lora_weights=False)
    model = peft.get_peft_model(LlamaForCausalLM.from_pretrained(tmp_path / "base"), settings)
    model.add_adapter("other", settings)
    head = model.base_model.model.lm_head = mh.SoftmaxHead.from_linear(model.base_model.model.lm_head)
    logits, features = model(TOKENS).logits, torch.randn(3, 16)
    model.load_state_dict(model.state_dict())
    model.save_pretrained(tmp_path / "adapter")
    opened = peft.PeftModel.from_pretrained(LlamaForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "adapter")
    near(opened(TOKENS).logits, logits, 1e-6)

    head.temperature = 2.0
    with model.disable_adapter(), pytest.raises(mh.InputError, match="weights have changed"):
        head.predict(features)
    model.set_adapter("other")
    with pytest.raises(mh.InputError, match="weights have changed"):
        head.predict(features)
    model.set_adapter("default")
    near(head.predict_proba(features), (head(features) / 2).softmax(-1), 1e-6)

    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    near(LlamaForCausalLM.from_pretrained(tmp_path / "merged")(TOKENS).logits, logits, 1e-5)


@pytest.mark.parametrize("kind", [LlamaForCausalLM, Llama])
@pytest.mark.parametrize("options", [{}, {"use_dora": True}], ids=["lora", "dora"])
def test_an_adapter_on_the_output_layer_is_trained(kind, options):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=2, target_modules=["lm_head"], init_lora_weights=False, **options)
    model = peft.get_peft_model(kind(config()), settings).base_model.model
    head = mh.SoftmaxHead.from_linear(model.lm_head, memory_budget=2000)
    trained = [parameter for parameter in head.parameters() if parameter.requires_grad]
    ours, dense = loss_through(head, model, TOKENS), model(TOKENS, labels=TOKENS).loss
    near(ours, dense, 1e-5)
    for one, other in zip(torch.autograd.grad(ours, trained), torch.autograd.grad(dense, trained), strict=True):
        assert other.any()
        near(one, other, 1e-6)

    features, target = torch.randn(30, 16), torch.arange(30)
    with pytest.raises(mh.InputError, match="adapter"):
        mh.fit(head, features, target)
    head.temperature = 2.0
    near(head.predict_proba(features), functional.softmax(model.lm_head(features) / 2, -1), 1e-6)
    trained[0].data += 0.01
    with pytest.raises(mh.InputError, match="weights have changed"):
        head.predict_proba(features)
