"""Loads a checkpoint by executing the code that it references. Used only with --trust."""

import ast
import logging
import pickle
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor, nn

from segexport.checkpoint.convert import ONE_TO_ONE_PREFIX
from segexport.errors import CheckpointError

logger = logging.getLogger(__name__)


class TrustedNetwork(nn.Module):
    """A training library's own model, with its head switched to export mode."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model.float().eval()
        head = list(model.get_submodule("model").children())[-1]
        attributes = {"export": True, "format": "onnx", "dynamic": True, "inplace": False}
        if getattr(head, "end2end", False):
            # The export needs every row in the usual columns, not the head's own top-k selection.
            attributes["end2end"] = False
            if getattr(head, "cv2", None) is None:
                for name, branch in head.named_children():
                    if name.startswith(ONE_TO_ONE_PREFIX):
                        attributes[name.removeprefix(ONE_TO_ONE_PREFIX)] = branch
        for name, value in attributes.items():
            setattr(head, name, value)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        detections, prototypes = self.model(images)
        return detections, prototypes


def load_trusted_network(path: Path) -> TrustedNetwork:
    """Unpickle a model with its own classes, which are installed or in the working directory.

    Raises CheckpointError if that code is missing or fails.
    """
    working_directory = str(Path.cwd())
    sys.path.insert(0, working_directory)
    try:
        pickle_module = SimpleNamespace(
            __name__="pickle", Unpickler=_ScriptAwareUnpickler, load=pickle.load
        )
        content = torch.load(path, "cpu", pickle_module, weights_only=False)
        if isinstance(content, dict):
            content = content.get("ema") or content["model"]
        return TrustedNetwork(getattr(content, "student_model", content)).eval()
    except CheckpointError:
        raise
    except ImportError as error:
        raise CheckpointError(
            f"its code cannot be imported ({error}). "
            "Install it, or run from the directory that holds it"
        ) from error
    except Exception as error:  # Third-party code can raise anything.
        raise CheckpointError(f"its own code failed to load it: {error!r}") from error
    finally:
        sys.path.remove(working_directory)


class _ScriptAwareUnpickler(pickle.Unpickler):
    """Resolves the names that were in `__main__` during training from the training script."""

    @cached_property
    def load_definition(self) -> Callable[[str], object]:
        return cache(_load_script_definition)

    def find_class(self, module_name: str, name: str) -> object:
        if module_name == "__main__" and not hasattr(sys.modules[module_name], name):
            return self.load_definition(name)
        return super().find_class(module_name, name)


def _load_script_definition(name: str) -> object:
    """Return the class or function `name` from the one script in the working directory with it."""
    pattern = re.compile(rf"^(class|def) {re.escape(name)}\b".encode(), re.MULTILINE)
    scripts = [path for path in sorted(Path().glob("*.py")) if pattern.search(path.read_bytes())]
    if len(scripts) != 1:
        raise CheckpointError(
            f"{name} comes from the training script, and here it is defined in "
            f"{' and '.join(map(str, scripts)) or 'no script'}. "
            "Run segexport in a directory where only that script defines it"
        )
    logger.info("Loading %s from %s.", name, scripts[0])
    return _execute_definitions(scripts[0])[name]


def _execute_definitions(script: Path) -> dict[str, object]:
    """Run only a script's imports, definitions and constants: importing it could start training."""
    namespace: dict[str, object] = {"__name__": script.stem, "__file__": str(script)}
    for statement in ast.parse(script.read_bytes()).body:
        nodes = list(ast.walk(statement))
        is_definition = isinstance(statement, ast.ClassDef | ast.FunctionDef)
        has_call = any(isinstance(node, ast.Call) for node in nodes)
        if is_definition or not has_call:
            with suppress(NameError):  # It depends on a statement that was skipped.
                exec(compile(ast.Module([statement], []), script, "exec"), namespace)
                continue
        if is_definition:
            continue
        # Delete the variables that a skipped statement assigns, so that none has a stale value.
        for node in nodes:
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                namespace.pop(node.id, None)
    return namespace
