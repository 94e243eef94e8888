"""Optional dependencies, and the command that installs a missing one."""

import importlib
import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from segrun.errors import MissingExtraError
from segrun.system.files import quote_path


def import_optional(module: str, extra: str) -> ModuleType:
    """Import and return `module`, which the extra named `extra` installs.

    Raises:
        MissingExtraError: It is not installed. The message has the command that installs it.
    """
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f'{error.name} is not installed. It comes with the "{extra}" extra. '
            f"Run: {build_install_command(extra)}"
        ) from error


def build_install_command(extra: str) -> str:
    """Return the shell command that installs `extra` into the current environment.

    It names the extra's requirements, so it works regardless of where segexport came from.
    """
    # Imported here, because both are slow to import.
    from importlib import metadata

    from packaging.requirements import Requirement

    distribution = metadata.distribution("segexport")
    arguments = []
    for requirement in map(Requirement, distribution.requires or []):
        marker = requirement.marker
        if not marker or not marker.evaluate({"extra": extra}):
            continue
        # A second OpenCV wheel would overwrite the files of the first.
        if requirement.name.startswith("opencv") and find_spec("cv2"):
            continue
        requirement.marker = None
        arguments.append(f'"{requirement}"')

    installer = f"{quote_path(sys.executable)} -m pip install"
    if Path(sys.prefix, "pipx_metadata.json").exists():
        installer = "pipx inject segexport"
    elif (distribution.read_text("INSTALLER") or "").strip() == "uv":
        installer = f"uv pip install --python {quote_path(sys.executable)}"
    return " ".join([installer, *arguments])
