"""Applies `roi`, `ignore` and `min_area` to the labels, as the runtime does to predictions."""

from dataclasses import replace

from segexport.labels import Dataset
from segexport.labels.dataset import Sample
from segrun import InputError, Mask, Masks
from segrun.options import Settings
from segrun.pipeline import find_excluded_masks


def mark_excluded_labels(dataset: Dataset, settings: Settings) -> Dataset:
    """Return `dataset` with the excluded labels as crowds, which are neither missed nor matched.

    Raises InputError if a region does not fit an image.
    """
    if settings.regions is None and not settings.min_area:
        return dataset
    return replace(dataset, samples=[_mark_sample(sample, settings) for sample in dataset.samples])


def _mark_sample(sample: Sample, settings: Settings) -> Sample:
    image_size = (sample.height, sample.width)
    masks = Masks(
        (Mask.from_rle(dict(label.to_rle(*image_size))) for label in sample.labels), image_size
    )
    try:
        exclusions = find_excluded_masks(masks, settings).tolist()
    except InputError as error:
        raise InputError(f"Cannot use {sample.path}: {error}") from error
    labels = [
        replace(label, is_crowd=True) if is_excluded else label
        for label, is_excluded in zip(sample.labels, exclusions, strict=True)
    ]
    return replace(sample, labels=labels)
