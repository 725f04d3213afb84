"""`use_head`, against the same head on the model's own hidden states."""

import copy
import pickle

import pytest
import torch
import transformers
from helpers import near
from safetensors.torch import load_file

import manyheads as mh
from manyheads.heads import HEADS
from manyheads.huggingface import as_backbone, head_of, load_pretrained, use_head

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}
SEQUENCES = transformers.AutoModelForSequenceClassification
TOKENS = torch.randint(1, 50, (40, 6), generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def tiny(family="bert", classes=4, auto=SEQUENCES):
    sizes = SIZES | {"intermediate_size": 16, "initializer_range": 0.5, "num_key_value_heads": 2}
    return auto.from_config(transformers.AutoConfig.for_model(family, num_labels=classes, **sizes)).eval()


def labels_for(head, shape=(40,)):
    return torch.rand(*shape, head.num_classes).round() if head.multilabel else torch.randint(head.num_classes, shape)


def calibrate(head):
    head.temperature = 2.0
    if head.multilabel:
        head.thresholds = torch.linspace(0.2, 0.7, head.num_classes)


def decisions(head, logits):
    return logits > 0 if head.multilabel else logits.argmax(-1)


@pytest.mark.parametrize("family", ["bert", "roberta", "llama"])
@pytest.mark.parametrize("name", HEADS)
def test_the_loss_and_the_decision_are_the_heads_own(name, family):
    head = use_head(model := tiny(family), HEADS[name], label_smoothing=0.0)
    torch.nn.init.normal_(head.weight)  # so that one-vs-one's votes and probabilities disagree
    calibrate(head)
    labels, features = labels_for(head), as_backbone(model)(TOKENS)
    output = model(TOKENS, labels=labels)
    near(output.loss, head.loss(features, labels), 1e-4)
    assert output.logits.shape == (40, 4)
    assert torch.equal(decisions(head, output.logits), head.predict(features))
    near(model(TOKENS, labels=labels, return_dict=False)[1], output.logits, 0)


def test_the_features_are_the_models_own_and_the_logits_give_the_probabilities():
    model = tiny()
    before, pooled = model(TOKENS).logits.softmax(-1), model.bert(TOKENS).pooler_output
    head = use_head(model, mh.OneVsOneHead, decision="coupling")
    near(as_backbone(model)(TOKENS), pooled, 0)
    near(model(TOKENS).logits.softmax(-1), before, 1e-5)
    head.temperature = 3.0
    near(model(TOKENS).logits.softmax(-1), head.predict_proba(pooled), 1e-6)


def test_a_token_classifier_with_weights_and_ignored_tokens():
    model, weight = tiny(auto=transformers.AutoModelForTokenClassification), torch.tensor([1.0, 2, 3, 4])
    labels = torch.randint(4, (40, 6)).masked_fill(TOKENS < 10, -100)
    expected = torch.nn.functional.cross_entropy(model(TOKENS).logits.mT, labels, weight)
    use_head(model, mh.SoftmaxHead, class_weight=weight)
    near(model(TOKENS, labels=labels).loss, expected, 1e-5)


def test_trainer_teaches_one_vs_one_and_reloads_its_best_checkpoint(tmp_path):
    head, labels = use_head(model := tiny("llama", 3), mh.OneVsOneHead), TOKENS[:, -1] % 3
    rows = [{"input_ids": tokens, "labels": label} for tokens, label in zip(TOKENS, labels, strict=True)]
    best = {"eval_strategy": "steps", "eval_steps": 25, "save_steps": 25, "load_best_model_at_end": True}
    arguments = transformers.TrainingArguments(tmp_path, max_steps=100, learning_rate=0.01, use_cpu=True, **best)
    (trainer := transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)).train()
    assert (head.predict(as_backbone(model.eval())(TOKENS)) == labels).float().mean() > 0.9
    opened = load_pretrained(SEQUENCES, trainer.state.best_model_checkpoint)
    near(opened(TOKENS).logits, trainer.predict(rows).predictions, 1e-4)


def test_accumulation_gives_the_step_of_the_whole_batch(tmp_path):
    rows, first = [{"input_ids": tokens, "labels": tokens[0] % 4} for tokens in TOKENS], tiny("llama")
    use_head(first, mh.OneVsRestHead)
    for model, steps in ((second := copy.deepcopy(first), 4), (first, 1)):
        batches = {"per_device_train_batch_size": 40 // steps, "gradient_accumulation_steps": steps, "max_grad_norm": 0}
        arguments = transformers.TrainingArguments(tmp_path, optim="sgd", learning_rate=0.1, use_cpu=True, **batches)
        transformers.Trainer(model, arguments, train_dataset=rows).train()
    near(head_of(first).weight, head_of(second).weight, 1e-5)


def test_a_pipeline_gives_the_heads_decision():
    head = use_head(model := tiny(), mh.OneVsOneHead)
    torch.nn.init.normal_(head.weight)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz"]
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    texts = [f"{one} {other}" for one in "abcdef" for other in "ghijkl"]
    found = transformers.pipeline("text-classification", model, tokenizer=tokenizer, device="cpu")(texts)
    expected = head.predict(as_backbone(model)(**tokenizer(texts, return_tensors="pt")))
    assert [one["label"] for one in found] == [f"LABEL_{index}" for index in expected.tolist()]


@pytest.mark.parametrize("family", ["roberta", "llama"])
@pytest.mark.parametrize("name", HEADS)
def test_it_is_saved_whole_and_never_opens_as_a_plain_layer(name, family, tmp_path):
    options = {"ovo": {"decision": "coupling"}, "focal": {"gamma": 1.0}, "ovr": {"pos_weight": [1, 2, 3]}}.get(name, {})
    head = use_head(model := tiny(family, 3), HEADS[name], **options)
    calibrate(head)
    model.save_pretrained(tmp_path, max_shard_size="3KB")
    expected = model(TOKENS, labels=(labels := labels_for(head)))
    for other in (load_pretrained(SEQUENCES, tmp_path), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        near(other(TOKENS).logits, expected.logits, 1e-6)
        near(other(TOKENS, labels=labels).loss, expected.loss, 1e-5)
    with pytest.raises(RuntimeError, match="mismatch"):
        SEQUENCES.from_pretrained(tmp_path)


def test_a_plain_softmax_still_opens_without_manyheads(tmp_path):
    use_head(model := tiny(), mh.SoftmaxHead, label_smoothing=0.1)
    model.save_pretrained(tmp_path)
    near(SEQUENCES.from_pretrained(tmp_path)(TOKENS).logits, model(TOKENS).logits, 0)


class Tagger(transformers.BertForSequenceClassification):
    def __init__(self, config):
        super().__init__(config)
        self.classifier = mh.MultiLabelHead(config.hidden_size, config.num_labels)
        self.post_init()


def test_a_head_in_a_class_of_ones_own_keeps_its_calibration(tmp_path):
    calibrate((model := Tagger(tiny().config)).classifier)
    model.save_pretrained(tmp_path)
    opened, report = Tagger.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    near(opened.classifier.thresholds, model.classifier.thresholds, 0)
    near(opened.classifier.predict_proba(features := torch.randn(5, 16)), model.classifier.predict_proba(features), 0)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_peft_trains_saves_and_loads_a_calibrated_head(family, tmp_path):
    peft = pytest.importorskip("peft")
    first = use_head(base := tiny(family), mh.MultiLabelHead)
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))
    model(TOKENS, labels=labels_for(first)).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert not torch.equal(head_of(model).weight, first.weight)
    calibrate(model.classifier if family == "bert" else head_of(model))  # which is PEFT's wrapper
    model.eval().save_pretrained(tmp_path)
    opened = peft.PeftModel.from_pretrained(base, tmp_path)
    near(head_of(opened).thresholds, torch.linspace(0.2, 0.7, 4), 0)
    near(opened(TOKENS).logits, model(TOKENS).logits, 1e-6)
    assert torch.equal(head_of(model).predict(as_backbone(model)(TOKENS)), model(TOKENS).logits > 0)
    near(model.merge_and_unload()(TOKENS).logits, opened(TOKENS).logits, 1e-4)


def test_a_calibration_of_the_head_that_peft_has_set_aside_is_not_lost_in_silence():
    peft = pytest.importorskip("peft")
    first = use_head(base := tiny(), mh.MultiLabelHead)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS"))
    calibrate(first)
    with pytest.raises(mh.InputError, match="head_of"):
        model(TOKENS)


def test_what_is_refused(tmp_path):
    use_head(used := tiny(), mh.SoftmaxHead)
    tiny().save_pretrained(tmp_path)
    for call, message in [
        (lambda: use_head(used, mh.SoftmaxHead), "has a head already"),
        (lambda: use_head(tiny(), "ovo"), "give the class of a head"),
        (lambda: use_head(tiny().bert, mh.SoftmaxHead), "does not end in"),
        (lambda: use_head(tiny(auto=transformers.AutoModelForMaskedLM), mh.SoftmaxHead), "does not end in"),
        (lambda: use_head(tiny(), mh.SoftmaxHead, class_weight=[1, 2]), "class_weight has shape"),
        (lambda: head_of(tiny()), "has no head"),
        (lambda: load_pretrained(SEQUENCES, tmp_path), "names a head"),
    ]:
        with pytest.raises(mh.InputError, match=message):
            call()


def test_the_features_include_pefts_prompt_and_prefix_tuning_is_refused():
    peft = pytest.importorskip("peft")
    use_head(base := tiny(), mh.OneVsRestHead)
    with pytest.raises(mh.InputError, match="prefix tuning"):
        peft.get_peft_model(copy.deepcopy(base), peft.PrefixTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=3))
    model = peft.get_peft_model(base, peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=3)).eval()
    near(head_of(model).predict_proba(as_backbone(model)(TOKENS)), model(TOKENS).logits.softmax(-1), 1e-6)


def test_an_adapter_never_opens_without_its_head_nor_is_saved_without_its_calibration(tmp_path):
    peft = pytest.importorskip("peft")
    use_head(base := tiny(classes=3), mh.OneVsOneHead)
    peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(task_type="SEQ_CLS")).save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="size mismatch"):
        peft.PeftModel.from_pretrained(tiny(classes=3), tmp_path)
    calibrate(head_of(frozen := peft.get_peft_model(base, peft.LoraConfig())))
    with pytest.raises(mh.InputError, match="modules_to_save"):
        frozen.save_pretrained(tmp_path)


def test_a_grown_head_is_saved_as_itself_though_its_config_is_shared(tmp_path):
    model = tiny(classes=3)
    head = use_head(model, mh.OneVsOneHead)
    use_head(SEQUENCES.from_config(model.config), mh.SoftmaxHead, label_smoothing=0.5)
    head.add_classes(2)
    model.save_pretrained(tmp_path)
    opened, labels = load_pretrained(SEQUENCES, tmp_path), labels_for(head)
    near(opened(TOKENS, labels=labels).loss, head.loss(as_backbone(model)(TOKENS), labels), 1e-5)
    assert opened.config.id2label[4] == "LABEL_4"


@pytest.mark.parametrize(("family", "name"), [("bert", "classifier"), ("roberta", "classifier.out_proj")])
def test_a_calibrated_head_that_was_merely_assigned_never_opens_as_a_plain_layer(tmp_path, family, name):
    model, again = tiny(family), tiny(family)
    model.set_submodule(name, head := mh.MultiLabelHead(16, 4))
    calibrate(head)
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        SEQUENCES.from_pretrained(tmp_path)
    again.set_submodule(name, opened := mh.MultiLabelHead(16, 4))
    again.load_state_dict(load_file(tmp_path / "model.safetensors"))
    near(opened.thresholds, head.thresholds, 0)
    near(opened.weight, head.weight, 0)


def test_peft_trains_and_saves_a_head_under_a_name_that_it_does_not_know(tmp_path):
    peft = pytest.importorskip("peft")
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "vocab_size": 50}
    base = SEQUENCES.from_config(transformers.T5Config(num_labels=3, decoder_start_token_id=0, **sizes))
    use_head(base, mh.OneVsOneHead)
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(task_type="SEQ_CLS"))
    assert head_of(model).weight.requires_grad
    torch.nn.init.normal_(head_of(model).weight)
    calibrate(head_of(model))
    model.save_pretrained(tmp_path)
    opened = head_of(peft.PeftModel.from_pretrained(base, tmp_path))
    near(opened.weight, head_of(model).weight, 0)
    assert opened.temperature == 2
