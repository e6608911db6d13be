"""The manual's code runs, and the targets, files and messages that it names exist."""

import ast
import dataclasses
import importlib.util
import inspect
import pathlib
import re
import sys
import textwrap

import pytest
from support import run_script

import torch2jax
from torch2jax import _settings
from torch2jax._api.options import PeerOptions
from torch2jax._options import Options

ROOT = pathlib.Path(__file__).parent.parent
FILES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
PAGES = {str(path.relative_to(ROOT)): path.read_text() for path in FILES}
DOCSTRINGS = {
    value.__name__: inspect.getdoc(value) or ""
    for value in (getattr(torch2jax, name) for name in torch2jax.__all__)
}
LAYERS = {}
for layer in ("nnx", "equinox"):  # Read from the source, since their libraries are optional.
    *_, definition = (
        node
        for node in ast.parse((ROOT / f"torch2jax/{layer}.py").read_text()).body
        if isinstance(node, ast.ClassDef)
    )
    LAYERS[f"{layer}.{definition.name}"] = definition
    DOCSTRINGS[f"{layer}.{definition.name}"] = ast.get_docstring(definition)
TEXTS = PAGES | {f"{name}()": text for name, text in DOCSTRINGS.items()}

FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
# A private folder or file of the package, such as `_jax/`, `_jax/lowering.py` or `_dtypes`.
IN_PACKAGE = re.compile(r"_[a-z][a-z_]*(/\w*)*(\.pyi?)?")
PACKAGE_PATHS = {
    path.relative_to(ROOT / "torch2jax").as_posix() + "/" * path.is_dir()
    for path in ROOT.glob("torch2jax/**/*")
} | {"_native"}
REQUIRED = {"jax", "numpy", "pytest", "torch", "torch2jax", *sys.stdlib_module_names}
# Each takes seconds to import.
HEAVY = {"keras", "peft", "torchao", "torchmetrics"}


def blocks(text):
    """A page's Python blocks, each with the page's own line numbers."""
    return [
        "\n" * text.count("\n", 0, block.start(3)) + textwrap.dedent(block[3])
        for block in FENCE.finditer(text)
        if block[2] == "python"
    ]


def libraries(code):
    return set(re.findall(r"^(?:from|import) (\w+)", code, re.MULTILINE)) - REQUIRED


def is_slow(code):
    return bool(libraries(code) & HEAVY) or "from_pretrained" in code


def programs():
    """Each page's quick blocks, and for one with slow blocks also the whole of it.

    A slow block that comes first sets up the rest. No other may define what a quick one needs.
    """
    for name, text in TEXTS.items():
        every = blocks(text)
        if every and not is_slow(every[0]):
            yield pytest.param(name, [code for code in every if not is_slow(code)], id=name)
        if any(map(is_slow, every)):
            yield pytest.param(name, every, id=f"{name}-whole", marks=pytest.mark.slow)


def commands(text):
    """A page's shell blocks and inline code."""
    shell = [block[3] for block in FENCE.finditer(text) if block[2] == "sh"]
    return [*shell, *re.findall(r"`([^`]+)`", FENCE.sub("", text))]


@pytest.mark.filterwarnings("ignore:.*is complex, and JAX's gradient")
@pytest.mark.parametrize(("name", "codes"), list(programs()))
def test_python_blocks_run(name, codes):
    if any("jax.config.update" in code or "os.environ" in code for code in codes):
        for library in libraries("\n".join(codes)):
            if importlib.util.find_spec(library) is None:
                pytest.skip(f"needs {library}")
        # A namespace of its own, so that the script's prelude hides no missing import.
        steps = [f"exec(compile({code!r}, {name!r}, 'exec'), page)" for code in codes]
        run_script("\n".join(["page = {'__name__': 'page'}", *steps]))
        return
    page = {"__name__": "page"}
    try:
        for code in codes:  # Those before one whose library is missing still run.
            for library in libraries(code):
                pytest.importorskip(library)
            try:
                exec(compile(code, name, "exec"), page)
            except OSError as error:
                if "from_pretrained" not in code:
                    raise
                pytest.skip(f"the model cannot be downloaded: {str(error).splitlines()[0]}")
    finally:
        torch2jax.set_tape_limit(None)


@pytest.mark.parametrize("name", TEXTS)
def test_no_block_escapes_by_its_language(name):
    assert {block[2] for block in FENCE.finditer(TEXTS[name])} <= {"python", "sh", "text"}


@pytest.mark.parametrize("name", PAGES)
def test_named_targets_and_files_exist(name):
    rules = re.findall(r"^(\w[\w. -]*):(?!=)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    targets = " ".join(rules).split()
    folders = r"(?<![\w/])(?:\.ci|benchmarks|cpp|docs|examples|tests|torch2jax)/[\w./-]*"
    for command in commands(PAGES[name]):
        for target in re.findall(r"\bmake ([\w.-]+)", command):
            assert target in targets
        for path in re.findall(folders, command):
            assert (ROOT / path).exists()
        if IN_PACKAGE.fullmatch(command):
            assert {command, f"{command}.py", f"{command}/"} & PACKAGE_PATHS, command
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", FENCE.sub("", PAGES[name])):
        assert ((ROOT / name).parent / link).exists()


def words_in_code(text):
    return set(re.findall(r"\w+", " ".join(commands(text))))


def test_the_options_page_names_every_public_name_and_parameter():
    page = PAGES["docs/options.md"]
    old = words_in_code(PAGES["docs/migration.md"].partition("## Old names")[2].split("\n## ")[0])
    names = {field.name for field in dataclasses.fields(Options)} | set(PeerOptions.__annotations__)
    names |= {*torch2jax.__all__, "TORCH2JAX_DISABLE", *_settings.OPTIMIZATIONS}
    assert names - words_in_code(page) - old == set()

    signatures = {
        name: set(inspect.signature(getattr(torch2jax, name)).parameters) - {"peer"}
        for name in set(torch2jax.__all__) - {"FallbackWarning", "Record"}
        if name == "torch2jax" or name not in old
    }
    for name, definition in LAYERS.items():
        (constructor,) = (
            node for node in definition.body if getattr(node, "name", 0) == "__init__"
        )
        arguments = *constructor.args.args[1:], *constructor.args.kwonlyargs
        signatures[name] = {argument.arg for argument in arguments} - signatures["wrap_module"]
    for name, parameters in signatures.items():
        # Its own section, or else its row of a table.
        found = re.search(rf"^## `{name}\((?s:.*?)(?=^## )|^\|.*`{name}\(.*", page, re.MULTILINE)
        assert found and parameters <= words_in_code(found[0]), name


def test_each_message_on_the_errors_page_is_in_the_source():
    strings = [path.read_text() for path in ROOT.glob("cpp/*.[ch]*")]
    for path in ROOT.glob("torch2jax/**/*.py"):
        nodes = ast.walk(ast.parse(path.read_text()))
        strings += [str(node.value) for node in nodes if isinstance(node, ast.Constant)]
    source = "\n".join(strings)
    messages = re.findall(r"^\| `([^`]+)`", PAGES["docs/errors.md"], re.MULTILINE)
    parts = [part for message in messages for part in message.split(" … ")]
    assert parts and [part for part in parts if part not in source] == []
