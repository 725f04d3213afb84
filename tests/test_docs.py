"""Each page's examples run in an empty folder, and print what the page shows. UPDATE_DOCS=1 writes that anew."""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, run
from matplotlib import pyplot
from omegaconf import OmegaConf

import manyheads as mh
from manyheads.commands.arguments import COMMANDS, GROUPS, described

DOCS, IS_UPDATE = ROOT / "docs", bool(os.environ.get("UPDATE_DOCS"))
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
EXAMPLE = re.compile(r"```(python|sh)\n(.*?)```(?:\n\n```output\n(.*?)```)?", re.DOTALL)
FRACTION = re.compile(r"(-?\d+\.\d+)(%?)")
TOLERANCE = 0.03  # of a share, or of a number that is above 1

KEYS_INTRO = """# Config keys

These are the keys of the command, as `--help` prints them, with their defaults. In Python they are keywords, without
the prefix `data.`, and a group is a dict: `fit={"kind": "sgd", "patience": 3}`.

Paths, column names and prompts need no Hydra escaping. Under `-m`, a comma starts a sweep, unless it is inside brackets
or inner quotes. `--cfg job` prints the config that a command line makes.

`train` also chooses one of each group: `data=toy2d`, `method=softmax`, `fit=exact` and `backbone=none` by default.
"""
CHOICES_INTRO = """
## Choices

Their arguments are those of the class or function that each names, in the [API](api.md).

| Choice | Its keys and their defaults |
|---|---|
"""


def text_of(page):
    return page.read_text(encoding="utf-8")


def fractions_in(text):
    return [float(digits) / (100 if sign else 1) for digits, sign in FRACTION.findall(text)]


def assert_alike(printed, shown):
    assert FRACTION.sub("#", printed).split() == FRACTION.sub("#", shown).split()
    assert fractions_in(printed) == pytest.approx(fractions_in(shown), abs=TOLERANCE, rel=TOLERANCE)


@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLE.search(text_of(page))], ids=lambda page: page.name)
def test_the_examples_print_what_is_shown(page, in_tmp, capsys):
    names = {}

    def checked(example):
        language, code, shown = example.groups()
        capsys.readouterr()
        if language == "python":
            exec(code, names)
        for line in code.splitlines():
            if line.startswith("manyheads "):
                run(*shlex.split(line, comments=True)[1:])
        if shown is None:
            return example[0]
        printed = capsys.readouterr().out
        assert_alike(printed, printed if IS_UPDATE else shown)
        return f"```{language}\n{code}```\n\n```output\n{printed}```"

    updated = EXAMPLE.sub(checked, text_of(page))
    pyplot.close("all")
    pictures = re.findall(r"\]\(\.\./images/(.*?)\)", updated)
    assert [name for name in pictures if not Path(name).exists()] == []
    if IS_UPDATE:
        page.write_text(updated, encoding="utf-8")
        for name in pictures:
            shutil.copy(name, DOCS / "images")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_api_page_has_every_name():
    shown = re.findall(r"^::: manyheads\.(\w+)$", text_of(DOCS / "api.md"), re.MULTILINE)
    assert {*mh.__all__} - {*shown} == {"METHODS"}


def keys_section(title, keys):
    lines = (re.fullmatch(r"(\S+): (.*?)  # (.*)", line).groups() for line in described(keys).splitlines())
    rows = "".join(f"| `{name}` | `{default}` | {about} |\n" for name, default, about in lines)
    return f"\n## `{title}`\n\n| Key | Default | Meaning |\n|---|---|---|\n{rows}"


def choice_row(file):
    config, prefix = OmegaConf.to_container(OmegaConf.load(file)), file.parent.name
    config, prefix = (config["network"], f"{prefix}.network") if config.get("network") else (config, prefix)
    own = [f"`{prefix}.{name}={value}`" for name, value in config.items() if name not in ("_target_", "defaults")]
    return f"| `{file.parent.name}={file.stem}` | {', '.join(own).replace('=None', '=null')} |\n"


def keys_page():
    sections = {"manyheads train": COMMANDS["train"]} | {name: keys for name, (_, keys) in GROUPS.items()}
    others = [keys_section(f"manyheads {name}", keys) for name, keys in COMMANDS.items() if name != "train"]
    files = sorted(file for group in ("data", "method", "backbone") for file in (ROOT / "conf" / group).glob("*.yaml"))
    tables = map(keys_section, sections, sections.values())
    return "".join([KEYS_INTRO, *tables, CHOICES_INTRO, *map(choice_row, files), *others])


def test_the_page_of_keys_is_made_from_the_settings():
    if IS_UPDATE:
        (DOCS / "keys.md").write_text(keys_page(), encoding="utf-8")
    assert text_of(DOCS / "keys.md") == keys_page()
