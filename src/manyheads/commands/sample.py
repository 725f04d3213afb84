"""`manyheads sample`: the six-word example, or text from a trained token head."""

import re
from typing import Any

import torch
from torch import Tensor

from manyheads._utils.ranks import chosen_device
from manyheads.commands.arguments import SampleSettings
from manyheads.data.tokens import FULL_STOP, words_of
from manyheads.errors import InputError, listed
from manyheads.model import load
from manyheads.preprocessing.inputs import TokenInputs
from manyheads.report.view import console, table
from manyheads.sampling import entropy_bits, sample, temperature_for, token_probs

EXAMPLE_PROMPT = "Dnes je krásný …"
EXAMPLE_LOGITS = {"den": 3.0, "večer": 2.2, "výhled": 1.6, "pocit": 1.0, "pes": -0.5, "kalkul": -2.0}


def run(settings: SampleSettings) -> None:
    generator = torch.Generator().manual_seed(settings.seed)
    if settings.model:
        print(_generate(settings.model, settings, generator))
    elif settings.prompt:
        raise InputError("prompt needs model=RUN/model; `manyheads train data=tokens` makes one.")
    else:
        _show_example(settings, generator)


def _shaping(settings: SampleSettings, logits: Tensor) -> dict[str, Any]:
    targets = {
        key: getattr(settings, key) for key in ("entropy_bits", "min_probability") if getattr(settings, key) is not None
    }
    given = 1.0 if settings.temperature is None else settings.temperature
    temperature = float(temperature_for(logits, **targets)) if targets else given
    return {"temperature": temperature} | {key: getattr(settings, key) for key in ("top_k", "top_p", "min_p")}


def _show_example(settings: SampleSettings, generator: torch.Generator) -> None:
    draws = settings.draws
    logits = torch.tensor(list(EXAMPLE_LOGITS.values()))
    shaping = _shaping(settings, logits)
    probs = token_probs(logits, **shaping)
    counts = sample(logits.expand(draws, -1), **shaping, generator=generator).bincount(minlength=len(logits))
    parts = zip(EXAMPLE_LOGITS.items(), probs, counts, strict=True)
    rows = [(word, logit, f"{prob:.5f}", f"{count / draws:.5f}") for (word, logit), prob, count in parts]
    print(f"{EXAMPLE_PROMPT}   (Czech for “Today is a beautiful …”)   temperature {shaping['temperature']:.4g}\n")
    console().print(table([("Word", "Logit", "Probability", f"Share of {draws:,} draws"), *rows]))
    print(f"\nEntropy: {entropy_bits(probs):.2f} bits, of at most {entropy_bits(token_probs(logits, torch.inf)):.2f}.")


def _generate(folder: str, settings: SampleSettings, generator: torch.Generator) -> str:
    model = load(folder).to(chosen_device(settings.device))
    if not isinstance(model.inputs, TokenInputs):
        raise InputError(f"{folder} does not predict words; `manyheads train data=tokens` makes one that does.")
    words, context = words_of(settings.prompt or ""), model.inputs.context
    if unknown := [word for word in words if word not in model.classes]:
        raise InputError(f"the model does not know {listed(unknown)}. Its words are: {' '.join(model.classes)}")
    recent = [model.classes.index(word) for word in [FULL_STOP] * context + words]
    for _ in range(settings.length):
        # Each sentence was learnt from a fresh start, with full stops for its context.
        stop = model.classes.index(FULL_STOP)
        recent = recent[-context:]
        since = max((place + 1 for place, token in enumerate(recent) if token == stop), default=0)
        features = model.inputs.encode([[stop] * since + recent[since:]])
        logits = torch.from_numpy(model.read(features, model.head.log_probabilities))[0]
        recent.append(int(sample(logits, **_shaping(settings, logits), generator=generator)))
        words.append(model.classes[recent[-1]])
    text = " ".join(words).replace(f" {FULL_STOP}", FULL_STOP)
    return re.sub(r"(^|\. )\w", lambda start: start[0].upper(), text)
