"""Renders the result of a search as text."""

from collections.abc import Iterator
from pathlib import Path

from segexport.evaluate.text_report import align_columns
from segexport.tune.search import Candidate, Search, Verdict
from segrun.system import quote_path

_HEADER = ["file", "device", "size", "ms", "speed", "mask AP", "loss", ""]
_TEXT_COLUMNS = [_HEADER.index(title) for title in ("file", "device", "size", "")]
_BYTES_PER_MB = 1e6


def format_report(
    search: Search, best: Candidate, model_path: Path, config_path: Path
) -> Iterator[str]:
    """Yield a table of all candidates, then which one was kept and how to run it."""
    backends = list(dict.fromkeys(candidate.backend for candidate in search.candidates))
    candidates = sorted(
        search.candidates,
        key=lambda candidate: (backends.index(candidate.backend), -sum(candidate.imgsz)),
    )
    rows = [_format_row(candidate, search, best) for candidate in candidates]
    yield from align_columns([_HEADER, *rows], _TEXT_COLUMNS)

    if best is search.baseline:
        yield f"Kept the default, {best}: nothing within the budget is clearly faster."
    else:
        yield (
            f"Kept {best}: {best.speedup:.2f}x the default's speed, at a loss of {best.loss} "
            f"points of mask AP (budget {search.budget:g})."
        )
    # A size that is inconclusive on the baseline's backend was not tried on the faster ones.
    inconclusive = [
        candidate
        for candidate in candidates
        if candidate.verdict is Verdict.INCONCLUSIVE
        and (candidate.speedup > best.speedup or candidate.backend is search.baseline.backend)
    ]
    if inconclusive:
        fastest = max(inconclusive, key=lambda candidate: candidate.speedup)
        yield f"More labelled images would tell whether {fastest} fits too."
    size_mb = model_path.stat().st_size / _BYTES_PER_MB
    yield f"Wrote {model_path} ({size_mb:.1f} MB), and {config_path} with its best threshold."
    yield "Next, with that threshold or with the default one:"
    yield f"  segrun photo.jpg --config {quote_path(config_path)}"
    yield f"  segrun photo.jpg --model {quote_path(model_path)} --device {best.backend.device}"


def _format_row(candidate: Candidate, search: Search, best: Candidate) -> list[str]:
    loss = candidate.loss
    mask_ap = f"{loss.mask_ap:.1f}" if loss else ""
    verdict = candidate.verdict.value
    if loss and candidate.scored_image_count < len(search.dataset.samples):
        # The AP on a subset is not comparable with the other rows, but the loss is.
        mask_ap = ""
        verdict = f"dropped after {candidate.scored_image_count} images"
    tags = []
    if candidate is search.baseline:
        tags.append("default")
    if candidate is best:
        tags.append("KEPT")
    height, width = candidate.imgsz
    return [
        candidate.backend.precision.upper(),
        candidate.backend.model.device,
        f"{height}x{width}",
        f"{search.baseline_ms / candidate.speedup:.1f}",
        f"{candidate.speedup:.2f}x",
        mask_ap,
        str(loss or ""),
        ", ".join(tags) or verdict,
    ]
