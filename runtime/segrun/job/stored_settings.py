"""The form in which a run directory stores the prediction options."""

from segrun.options import PipelineSettings, Regions


def serialize_settings(settings: PipelineSettings) -> dict[str, object]:
    """Return the options that determine a run's results, as JSON-serializable values.

    The keys and the form of their values are a stored format, and never change. Store a new
    option under its library keyword: a run that predates it resumes unless the option is given.
    """
    inference = settings.inference
    decoding = settings.decoding
    stages = settings.stages
    regions = inference.regions or Regions()
    return {
        "conf": inference.conf,
        "class_conf": inference.class_conf,
        "iou": inference.iou,
        "imgsz": inference.imgsz,
        "agnostic": inference.agnostic,
        "classes": inference.classes,
        "max_det": inference.max_det,
        "mask_threshold": inference.mask_threshold,
        "mask_margin": inference.mask_margin,
        "tile": inference.tile,
        "min_area": inference.min_area,
        "roi": regions.roi,
        "ignore": regions.ignore,
        "zones": regions.zones,
        "lines": regions.lines,
        "regions": bool(regions.path),  # The file's shapes are in the four keys above.
        "sample_range": decoding.sample_range,
        "bands": decoding.bands,
        "every": decoding.every,
        "start": decoding.start,
        "end": decoding.end,
        "skip_still": stages.skip_still,
        "track": stages.track,
        "track_buffer": stages.track_buffer,
        "propagate": stages.propagate,
    }
