"""The manual is true: its examples run, its links resolve, and its references are up to date."""

import ast
import asyncio
import inspect
import itertools
import re
import shlex
import subprocess
import types
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from forge.cli import main, parse_arguments
from forge.data.columns import ANSWER_FIELDS, PROMPT_FIELDS
from forge.recipes.config import read_config
from tests.references import PAGES
from tests.surface import ROOT

MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

each_page = pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)


class Reader:
    """Follows a page in a folder that `forge init` has filled, with a tiny model for the real one."""

    def __init__(self, model):
        self.model = model
        self.small = [f"model={model}", "steps=2", "eval.limit=4", "prompts_per_step=2"]
        self.notebook = types.ModuleType("__main__")
        main(["init"])
        Path("config.yaml").write_text(Path("config.yaml").read_text().replace(REAL_MODEL, model))

    def python(self, source):
        if named := re.match(r"# (\w+\.py)\n", source):
            Path(named[1]).write_text(source)
            return
        code = compile(
            source.replace(REAL_MODEL, self.model), "<docs>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        )
        if inspect.iscoroutine(running := eval(code, vars(self.notebook))):
            asyncio.run(running)

    def yaml(self, source):
        base, example = (
            OmegaConf.load("config.yaml"),
            OmegaConf.create(source.replace(REAL_MODEL, self.model)),
        )
        if OmegaConf.is_list(example.get("dataset")):
            del base["dataset"]
        OmegaConf.save(OmegaConf.merge(base, example), "example.yaml")
        read_config("example.yaml")
        if "hosts" not in source and "with_gpus" not in source:
            output = f"output_dir=outputs/{hash(source)}"
            assert main(["run", "--config", "example.yaml", *self.small, output]) == 0

    def sh(self, source):
        for line in source.splitlines():
            words = shlex.split(line.replace(REAL_MODEL, self.model), comments=True)
            program, *arguments = itertools.dropwhile(lambda word: "=" in word, words)
            if program == "forge" and (program != words[0] or arguments[0] == "worker"):
                parse_arguments(arguments)
            elif program == "forge":
                assert main([*arguments, *self.small * (arguments[0] in ("run", "check"))]) == 0
            elif program == "make":
                subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True)
            else:
                paths = [word for word in arguments if word.endswith((".py", ".yaml"))]
                assert program in ("python", "pytest") and all((ROOT / path).exists() for path in paths)

    def text(self, source):
        """A drawing, or a command's output."""


@each_page
def test_the_examples_run(page, tmp_path, monkeypatch, tiny_model):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DISTRIBUTED_BACKEND", "local")
    reader = Reader(tiny_model(max_position_embeddings=1024))
    for language, source in BLOCK.findall(page.read_text()):
        getattr(reader, language)(source)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_the_links_resolve(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)
    assert page.name == "README.md" or f"(docs/{page.name})" in MANUAL[0].read_text()


def test_the_references_are_up_to_date():
    assert {path: path.read_text() for path in PAGES} == {path: page() for path, page in PAGES.items()}, (
        "Run make docs"
    )


def test_the_recognised_columns_are_listed_in_order():
    for names in (PROMPT_FIELDS, ANSWER_FIELDS):
        assert ", ".join(f"`{name}`" for name in names) in (ROOT / "docs/data.md").read_text()
