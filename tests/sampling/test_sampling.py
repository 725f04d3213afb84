import math

import pytest
import torch
from helpers import near
from scipy.stats import chisquare
from transformers.generation import logits_process as warpers

import manyheads as mh
from manyheads.sampling import entropy_bits

WORDS = torch.tensor([3.0, 2.2, 1.6, 1.0, -0.5, -2.0])


def survivors(logits, **settings):
    return mh.token_probs(torch.as_tensor(logits), **settings).nonzero()[:, 0].tolist()


@pytest.mark.parametrize(
    ("temperature", "first", "last", "ratio", "bits"),
    [(0.5, 0.780, 0.000035, 4.95, 1.00), (1, 0.535, 0.0036, 2.23, 1.76), (2, 0.358, 0.029, 1.49, 2.25)],
)
def test_the_six_words(temperature, first, last, ratio, bits):
    probs = mh.token_probs(WORDS, temperature=temperature)
    near([probs[0], probs[0] / probs[1], entropy_bits(probs)], [first, ratio, bits], 5e-3)
    assert probs[-1].item() == pytest.approx(last, rel=0.02)


def test_the_least_likely_word_reaches_a_tenth_but_never_a_sixth():
    near(mh.temperature_for(WORDS, min_probability=0.1), 6.076)
    with pytest.raises(mh.InputError, match=r"less than 0\.1667"):
        mh.temperature_for(WORDS, min_probability=1 / 6)
    with pytest.raises(mh.InputError, match=r"less than 2\.585"):
        mh.temperature_for(WORDS, entropy_bits=3)


def test_a_temperature_for_each_rows_entropy(device):
    logits = torch.randn(2, 3, 500, device=device) * torch.tensor([0.01, 1, 100], device=device)[:, None]
    logits[..., ::3] = -math.inf
    wanted = torch.tensor([[0, 2, 8], [5, 0.1, 3]])
    near(entropy_bits(mh.token_probs(logits, temperature=mh.temperature_for(logits, entropy_bits=wanted))), wanted)


@pytest.mark.parametrize("temperature", [0, 1e-4, 1e-40, 1e-300])
def test_a_cold_draw_is_the_largest_logit(temperature):
    logits = torch.tensor([[10, 9], [9, 10]], dtype=torch.float16)
    near(mh.token_probs(logits, temperature=temperature), torch.eye(2), 0)
    assert mh.sample(logits, temperature=temperature).tolist() == [0, 1]


def test_infinite_temperature():
    logits = torch.tensor([1, -math.inf, 5, 3])
    near(mh.token_probs(logits, temperature=math.inf), [1 / 3, 0, 1 / 3, 1 / 3], 1e-6)
    assert (
        survivors(logits, temperature=math.inf, top_k=2) == survivors(logits, temperature=math.inf, top_p=0.6) == [2, 3]
    )


@pytest.mark.parametrize(
    ("logits", "settings", "words"),
    [
        ([1.0, 2], {"temperature": -1}, "temperature is -1"),
        ([1.0, 2], {"temperature": math.nan}, "temperature is nan"),
        ([[1.0, 2], [1, math.nan]], {}, "row 1 hold NaN"),
        ([-math.inf] * 2, {}, "are all -inf"),
        ([math.inf, 0], {}, r"hold \+inf"),
        ([1.0, 2], {"top_k": 0}, "top_k is 0"),
        ([1.0, 2], {"top_p": 1.5}, "top_p is 1.5"),
        ([[1.0, 2]] * 2, {"min_p": [0.1] * 3}, "one for each row"),
    ],
)
def test_errors_say_which(logits, settings, words):
    with pytest.raises(mh.InputError, match=words):
        mh.sample(torch.tensor(logits), **settings)


def test_filter_edges():
    halves = torch.tensor([0.5, 0.25, 0.125, 0.125]).log()
    assert [survivors(halves, top_p=p) for p in (0.75, 0.6, 1e-8, 0.8, 1)] == [
        [0, 1],
        [0, 1],
        [0],
        [0, 1, 2],
        [0, 1, 2, 3],
    ]
    assert survivors([0.0, -60], top_p=1) == [0, 1]
    assert survivors([1.0, 1, 0], top_k=1) == survivors([1.0, 1, 0], temperature=0) == [0]
    assert survivors(torch.tensor([0.1, 0.2, 0.3, 0.4]).log(), top_k=2, top_p=0.5) == [3]
    assert survivors(halves, min_p=0.5) == [0, 1]
    assert survivors(torch.zeros(1000), top_p=0.25) == list(range(250))
    assert survivors([0, -math.inf, 1, -math.inf], top_k=3) == [0, 2]


@pytest.mark.parametrize("seed", range(12))
def test_distributions_equal_those_of_the_transformers_warpers(seed, device):
    torch.manual_seed(seed)
    logits = (torch.randn(5, 3001) * [0.3, 2, 6][seed % 3]).double()
    settings = {
        "temperature": 0.3 + 2 * torch.rand(5).double(),
        "top_k": torch.tensor([1, 7, 300, 2999, 5000]),
        "top_p": torch.rand(5).double() ** 0.3,
        "min_p": torch.rand(5).double() * 0.01,
    }
    kinds = (
        warpers.TemperatureLogitsWarper,
        warpers.TopKLogitsWarper,
        warpers.TopPLogitsWarper,
        warpers.MinPLogitsWarper,
    )
    used = {name: kind for name, kind in zip(settings, kinds, strict=True) if torch.rand(()) < 0.7}
    probs = mh.token_probs(logits.to(device), **{name: settings[name] for name in used})
    for row, expected in enumerate(logits.split(1)):
        for name, kind in used.items():
            expected = kind(settings[name][row].item())(None, expected)
        near(probs[row], expected[0].softmax(-1), 1e-12)


@pytest.mark.parametrize("size", [6, 256, 700])
@pytest.mark.parametrize("settings", [{"temperature": 1.5}, {"top_p": 0.8}, {"top_k": 5, "min_p": 0.1}])
def test_draws_follow_the_distribution(size, settings, device):
    logits = torch.randn(size).index_fill(0, torch.tensor([0, 3]), -math.inf).to(device)
    probs, generator = mh.token_probs(logits, **settings).double().cpu(), torch.Generator(device).manual_seed(1)
    tokens, log_probs = mh.sample(logits.expand(40_000, -1), **settings, generator=generator, return_log_prob=True)
    counts = tokens.cpu().bincount(minlength=size)
    assert not counts[probs == 0].any()
    assert chisquare(counts[probs > 0], 40_000 * probs[probs > 0] / probs.sum()).pvalue > 1e-3
    near(log_probs, probs[tokens.cpu()].log(), 1e-5)
    assert (tokens == mh.sample(logits.expand(40_000, -1), **settings, generator=generator.manual_seed(1))).all()


def test_half_precision_invents_and_loses_nothing():
    one_hot = torch.full((150_000,), -math.inf, dtype=torch.float16).index_fill(0, torch.tensor(149_999), 0)
    assert (mh.sample(one_hot.expand(300, -1)) == 149_999).all()
    tail = torch.tensor([math.log(0.89 * 999 / 0.11)] + [0] * 999, dtype=torch.bfloat16)
    near((mh.sample(tail.expand(40_000, -1)) > 0).float().mean(), 0.11, 0.006)


def test_top_p_among_very_many_ties():
    logits = torch.full((150_000,), -1.1).index_fill(0, torch.tensor(0), 0)
    assert (
        mh.token_probs(logits, top_p=0.9).count_nonzero() == mh.token_probs(logits.double(), top_p=0.9).count_nonzero()
    )


def test_with_a_generator_for_each_row_its_token_does_not_depend_on_the_batch():
    def generators(seeds):
        return [torch.Generator().manual_seed(seed) for seed in seeds]

    logits = torch.randn(30, 1000)
    together = mh.sample(logits, top_p=0.9, generator=generators(range(30)))
    alone = [mh.sample(row, top_p=0.9, generator=own) for row, own in zip(logits, generators(range(30)), strict=True)]
    assert together.tolist() == torch.stack(alone).tolist()
    with pytest.raises(mh.InputError, match="each of 30 rows"):
        mh.sample(logits, generator=generators([1]))


@pytest.mark.parametrize("settings", [{}, {"temperature": 0}, {"top_k": 5, "top_p": 0.9, "min_p": 0.05}])
def test_it_compiles_whole(settings):
    def draw(logits):
        return mh.token_probs(logits, **settings), *mh.sample(logits, **settings, return_log_prob=True)

    torch.compiler.reset()
    compiled = torch.compile(draw, fullgraph=True, backend="aot_eager")
    for rows in (3, 8):
        logits, results = torch.randn(rows, 700), []
        for function in (draw, compiled):
            torch.manual_seed(rows)
            results.append(function(logits))
        for one, other in zip(*results, strict=True):
            near(one, other, 1e-6)
    with pytest.raises(RuntimeError, match="NaN"):
        compiled(logits * torch.nan)


def test_a_row_that_cannot_have_an_entropy_gets_its_nearest():
    logits = torch.randn(4, 50).bfloat16()
    logits[0, 1:], logits[1, :8], logits[2, 2:] = -math.inf, 5, -math.inf
    probs = mh.token_probs(logits, mh.temperature_for(logits, entropy_bits=2))
    near(entropy_bits(probs), [0, 3, 1, 2])
    logits[1] = 1
    probs = mh.token_probs(logits, mh.temperature_for(logits, min_probability=0.01))
    near(probs.masked_fill(logits == -math.inf, 1).amin(-1), [1, 0.02, 0.01, 0.01], 1e-5)


@pytest.mark.parametrize("seed", range(30))
def test_top_k_keeps_what_a_stable_sort_puts_first(seed, device):
    torch.manual_seed(seed)
    width, k = [7, 300, 5121, 70_001, 20_480][seed % 5], [1, 2, 20][seed % 3]
    logits = torch.randn(2, 2, width, device=device).mul(10 ** (seed % 4)).round()
    logits[0, 0, 3:], logits[1, 1, -1] = -math.inf, 1e4
    order = logits.argsort(descending=True, stable=True)[..., :k]
    is_kept = torch.zeros_like(logits, dtype=torch.bool).scatter(-1, order, True) & logits.isfinite()
    for top_k in (k, torch.full((2, 2), k)):
        assert torch.equal(mh.token_probs(logits, math.inf, top_k=top_k) > 0, is_kept)
    assert is_kept.gather(-1, mh.sample(logits, math.inf, top_k=k)[..., None]).all()
    logits[0, 1, width // 2] = math.nan
    with pytest.raises(mh.InputError, match="row 1 hold NaN"):
        mh.sample(logits, top_k=k)
