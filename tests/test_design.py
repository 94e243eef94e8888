"""The boundaries that docs/develop.md describes."""

import ast
import graphlib
import importlib
import re

import pytest

from tests.support import ROOT

MAX_MANUAL_WORDS = 20_000
# The modules of segrun that the exporter may import from.
PUBLIC_MODULES = {
    *("backends", "backends.tensorrt.library", "boxes", "commands", "devices", "drawing"),
    *("errors", "masks", "model", "options", "ort", "outputs", "pipeline", "processing"),
    *("sources", "system"),
}


def read_sources(*directories):
    """Return the text of each Python file by its path in the repository."""
    return {
        path.relative_to(ROOT).as_posix(): path.read_text()
        for directory in directories
        for path in (ROOT / directory).rglob("*.py")
    }


def get_module_name(path):
    return ".".join(path.removesuffix(".py").split("/")[1:]).removesuffix(".__init__")


def find_imported_modules(node, module_names):
    """Yield the members of `module_names` that the code imports, at any time, to run."""
    if isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
        children = node.orelse
    else:
        children = ast.iter_child_nodes(node)
    if isinstance(node, ast.Import):
        yield from module_names & {alias.name for alias in node.names}
    elif isinstance(node, ast.ImportFrom):
        for alias in node.names:
            submodule = f"{node.module}.{alias.name}"
            yield from module_names & {submodule if submodule in module_names else node.module}
    for child in children:
        yield from find_imported_modules(child, module_names)


@pytest.fixture(scope="module")
def import_graph():
    sources = read_sources("exporter", "runtime")
    trees = {get_module_name(path): ast.parse(text) for path, text in sources.items()}
    return {name: set(find_imported_modules(tree, set(trees))) for name, tree in trees.items()}


def test_modules_have_no_import_cycle(import_graph):
    assert "segrun.errors" in import_graph["segrun"]
    graphlib.TopologicalSorter(import_graph).prepare()  # Raises CycleError, which lists the cycle.


def test_subpackages_have_no_import_cycle(import_graph):
    def get_subpackage(module_name):
        return ".".join(module_name.split(".")[:2])

    graph = {}
    for module_name, imported_names in import_graph.items():
        subpackage = get_subpackage(module_name)
        dependencies = set(map(get_subpackage, imported_names)) - {subpackage}
        graph.setdefault(subpackage, set()).update(dependencies)
    graphlib.TopologicalSorter(graph).prepare()


def test_the_exporter_imports_only_public_names_of_the_runtime():
    for path, text in read_sources("exporter").items():
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("segrun."):
                assert node.module.removeprefix("segrun.") in PUBLIC_MODULES, path
                module = importlib.import_module(node.module)
                public_names = set(getattr(module, "__all__", dir(module)))
                assert {alias.name for alias in node.names} <= public_names, path


def test_only_the_model_package_uses_layout_names_and_metadata():
    sources = read_sources("exporter", "runtime")

    def find_files(pattern):
        return {path for path, text in sources.items() if re.search(pattern, text)}

    assert find_files(r'"yolov[58]"') == {"runtime/segrun/model/yolo.py"}
    # Video containers and streams have metadata too, which is not a model's.
    assert find_files(r"(?<!container\.)(?<!stream\.)metadata(\[|\.get\()") <= {
        "runtime/segrun/model/metadata.py",
        "runtime/segrun/model/rfdetr.py",
    }


def test_the_manual_is_within_its_word_limit():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    word_counts = {page.name: len(page.read_text().split()) for page in pages}
    assert sum(word_counts.values()) <= MAX_MANUAL_WORDS, word_counts
