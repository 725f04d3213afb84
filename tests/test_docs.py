import re
import shlex

import pytest
from helpers import ROOT, churn, plants, run
from omegaconf import OmegaConf
from tiny_encoders import sentences

import manyheads as mh
from manyheads.commands.arguments import COMMANDS, GROUPS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```(python|sh)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, in_tmp):
    plants().to_csv("plants.csv", index=False)
    churn().to_csv("churn.csv", index=False)
    churn(seed=1).to_csv("june.csv", index=False)
    sentences().to_csv("tickets.csv", index=False)
    names = {}
    for language, code in examples(page):
        if language == "python":
            exec(code, names)
        for line in code.splitlines():
            if line.startswith("manyheads "):
                run(*shlex.split(line, comments=True)[1:])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_reference_has_every_name_and_key():
    keys = {
        name for typed in (*COMMANDS.values(), *(typed for _, typed in GROUPS.values())) for name in typed.defaults()
    }
    for file in (ROOT / "conf").rglob("*.yaml"):
        config = OmegaConf.load(file)
        keys |= {
            *config,
            *config.get("data", {}),
            *config.get("method", {}),
            *config.get("backbone", {}).get("network", {}),
        }
    listed = re.findall(r"`(\w+)`", (ROOT / "docs" / "reference.md").read_text(encoding="utf-8"))
    assert {*mh.__all__, *keys} - {*listed} == {"defaults", "hydra"} - {*listed}
