"""The report of an export, as text for people and as JSON for programs."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

BYTES_PER_MEGABYTE = 1e6


@dataclass(frozen=True)
class CheckResult:
    """One passed step of the self-check. A step that fails raises ExportError instead.

    `summary` is a clause of the one-line report, `details` the text for --verbose, and `metrics`
    the same figures by name. `warnings` are reservations that are always shown.
    """

    name: str
    summary: str
    details: str
    metrics: Mapping[str, float] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class GraphDescription:
    """An exported graph. `imgsz` is (height, width), and a string in a shape is a dynamic axis."""

    class_count: int
    imgsz: tuple[int, int]
    precision: str
    opset: int
    inputs: dict[str, list[int | str]]
    outputs: dict[str, list[int | str]]

    def format_lines(self) -> list[str]:
        """Return a headline, and a line for each input and output."""
        height, width = self.imgsz
        classes = "1 class" if self.class_count == 1 else f"{self.class_count} classes"
        lines = [
            f"{classes}, image size {height}x{width}, {self.precision.upper()}, opset {self.opset}"
        ]
        for name, shape in (self.inputs | self.outputs).items():
            lines.append(f"  {name:8} [{', '.join(map(str, shape))}]")
        return lines


@dataclass(frozen=True)
class ExportReport:
    """`graph` is None for an engine built from ONNX. `replaced` describes an overwritten file."""

    path: Path
    size_bytes: int
    graph: GraphDescription | None
    checks: list[CheckResult]
    replaced: str | None

    @property
    def warnings(self) -> list[str]:
        """The warnings of all the checks."""
        return [warning for check in self.checks for warning in check.warnings]

    def format_text(self, verbose: bool = False) -> str:
        """Return the report without its warnings. `verbose` adds the figures of each check."""
        lines = self.graph.format_lines() if self.graph else []
        lines.append(f"Self-check passed: {'; '.join(check.summary for check in self.checks)}.")
        if verbose:
            lines += [f"  {line}" for check in self.checks for line in check.details.splitlines()]
        if self.replaced:
            lines.append(f"Replaced the previous {self.path} ({self.replaced}).")
        lines.append(f"Wrote {self.path} ({self.size_bytes / BYTES_PER_MEGABYTE:.1f} MB).")
        return "\n".join(lines)

    def format_json(self) -> str:
        """Return the whole report as one JSON object, on one line."""
        return json.dumps(asdict(self) | {"path": str(self.path)}, allow_nan=False)
