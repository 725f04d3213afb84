"""The examples at a small size, and the GPU benchmarks on the CPU, so that they stay ready to run."""

import re
import runpy
import sys

import pytest
import torch
from helpers import ROOT, from_the_hub, needs_whole_install, shell
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel


def script(name, *words):
    return shell(sys.executable, ROOT / "scripts" / f"{name}.py", *words)


def test_two_heads_on_one_backbone():
    assert [float(share) > 0.96 for share in re.findall(r"right: (.*)", script("examples/two_heads"))] == [True, True]


def test_grpo_raises_the_reward():
    first, *_, last = map(float, re.findall(r"reward (.*)", script("examples/grpo", "--steps", 75)))
    assert first < 0.2 < 0.8 < last


def test_the_benchmark_of_a_language_model_races_equal_losses(tmp_path):
    GPT2LMHeadModel(GPT2Config(n_embd=16, n_layer=1, n_head=2)).save_pretrained(tmp_path)
    output = script("benchmarks/language_model", "--model", tmp_path, "--batch", 2, "--length", 16)
    values = [float(line.split("|")[5]) for line in output.splitlines()[2:]]
    assert values[1::2] == pytest.approx(values[::2], rel=1e-5)


def test_the_benchmark_of_log_prob_races_equal_gradients():
    rows = script("benchmarks/distribution", "--shrink", 16, "--budget", 1, "--features", 8).splitlines()[2:]
    assert [float(row.split("|")[6]) < 1e-4 for row in rows] == [True] * 4


def test_temperature_zero_is_the_models_own_greedy_text():
    model = AutoModelForCausalLM.from_pretrained(from_the_hub("distilbert/distilgpt2"))
    generate, prompt = (
        runpy.run_path(str(ROOT / "scripts" / "examples" / "generate.py"))["generate"],
        torch.tensor([[464, 1468, 3797]]),
    )
    greedy = model.generate(prompt, do_sample=False, max_new_tokens=15)
    assert (
        generate(model, prompt, 15, temperature=0).tolist()
        == greedy.tolist()
        != generate(model, prompt, 15, entropy_bits=6).tolist()
    )


def test_the_gpu_benchmark_of_the_fit_runs():
    output = script("benchmarks/fit_gpu", "--device", "cpu", "--rows", 3000, "--features", 16, "--classes", 20)
    assert [float(line.split("|")[3]) <= 1e-4 for line in output.splitlines()[2:]] == [True] * 4


def test_the_gpu_check_writes_one_table(tmp_path):
    shell(sys.executable, ROOT / "scripts" / "gpu-check", "--device", "cpu", "--out", tmp_path)
    rows = [line.split(" | ") for line in (tmp_path / "gpu-check.md").read_text(encoding="utf-8").splitlines()[4:]]
    assert list(dict.fromkeys(row[0][2:] for row in rows)) == ["tests", "ordinary", "loss", "sampler", "fit_gpu"]
    assert "passed" in rows[0][2]
    assert all(len(row) == 3 and re.search(r"\d m?s", row[2]) for row in rows[1:])


def test_the_benchmark_of_the_loss_races_equal_losses():
    rows = [line.split("|") for line in script("benchmarks/loss", "--shrink", 16).splitlines()[2:] if "|" in line]
    assert len({(row[1], round(float(row[5]), 1)) for row in rows if row[5].strip()}) == 2


def test_the_benchmark_of_the_fit_races_to_the_same_gap():
    needs_whole_install()
    (row,) = (line.split("|") for line in script("benchmarks/fit", "cancer").splitlines()[2:])
    assert float(row[3]) <= 1e-4
    assert "tol" in row[6]
