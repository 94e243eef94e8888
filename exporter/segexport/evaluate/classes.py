"""Maps a model's classes to those of the labels, or of another model."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Literal

from segexport.errors import LabelError
from segexport.labels import Dataset
from segexport.labels.paths import normalize_name

log = logging.getLogger(__name__)

# The training libraries' name for the class of a model trained with single_cls.
_SINGLE_CLASS_NAME = "item"
_MAX_LISTED_NAMES = 5


@dataclass(frozen=True)
class ClassMapping:
    """The name under which each class is scored. A class that is absent is not scored."""

    matched_by: Literal["name", "number", "single class"]
    by_class_id: dict[int, str]
    """For the model's classes."""
    by_label_name: dict[str, str]
    """For the dataset's classes."""

    def describe_matching(self) -> str:
        """Return a sentence that says how the classes were matched."""
        if self.matched_by == "single class":
            label_names = _format_names(self.by_label_name)
            return f"The model has one class, so every label counts as it: {label_names}."
        pairs = [f"{class_id} = {name}" for class_id, name in self.by_class_id.items()]
        return f"Classes are matched by {self.matched_by}: {_format_names(pairs)}."

    def select_classes(self, class_ids: Collection[int]) -> "ClassMapping":
        """Return a mapping that scores only the model's classes in `class_ids`."""
        by_class_id = {key: name for key, name in self.by_class_id.items() if key in class_ids}
        selected_names = set(by_class_id.values())
        by_label_name = {
            key: name for key, name in self.by_label_name.items() if name in selected_names
        }
        return ClassMapping(self.matched_by, by_class_id, by_label_name)


def match_classes(dataset: Dataset, model_names: dict[int, str]) -> ClassMapping:
    """Match by name or, if the names carry no meaning, as a single class or by number.

    Raises LabelError if none of the three applies.
    """
    labelled_names = dataset.list_labelled_classes()
    dataset_names = dataset.names
    # Roboflow's COCO files start with a category that only groups the others.
    if len(dataset_names) == len(model_names) + 1 and dataset_names[0] in dataset.supercategories:
        dataset_names = dataset_names[1:]
    lacks_names = _are_placeholders(model_names) or _are_placeholders(
        dict(enumerate(dataset_names))
    )
    # A file without metadata may not even state its number of classes.
    can_match_by_number = lacks_names and len(model_names) in (0, len(dataset_names))

    # The placeholders class0 and class1 overlap the names class1 and class2 by coincidence.
    common_names = _match_by_name(dataset_names, model_names).by_label_name.keys()
    is_coincidence = can_match_by_number and common_names != set(dataset_names)
    if _match_by_name(labelled_names, model_names).by_label_name and not is_coincidence:
        # A listed class without labels has no AP, but its predictions are false positives.
        return _match_by_name([*dataset.names, *labelled_names], model_names)
    if len(model_names) == 1:
        [name] = model_names.values()
        if name == _SINGLE_CLASS_NAME or _are_placeholders(model_names) or len(dataset_names) == 1:
            return ClassMapping("single class", model_names, dict.fromkeys(labelled_names, name))
    if can_match_by_number:
        # RF-DETR's class ids are not contiguous.
        class_ids = sorted(model_names) or range(len(dataset_names))
        by_class_id = dict(zip(class_ids, dataset_names, strict=True))
        return ClassMapping("number", by_class_id, {name: name for name in dataset_names})
    hint = "Classes are matched by name."
    if lacks_names:
        hint = (
            "Classes without names are matched by number, but the model has "
            f"{len(model_names)} and the labels have {len(dataset_names)}."
        )
    raise LabelError(
        f"No labelled class ({_format_names(labelled_names)}) has the name of one of the model's "
        f"({_format_names(model_names.values())}). {hint}"
    )


def match_recorded_classes(dataset: Dataset, recorded_names: dict[int, str]) -> ClassMapping:
    """Like `match_classes`, for saved records, which name only the classes that were predicted.

    A labelled class without any prediction is scored, as missed: omitting it would raise the AP.
    """
    labelled_names = dataset.list_labelled_classes()
    names = recorded_names
    if _are_placeholders(names) or _are_placeholders(dict(enumerate(dataset.names))):
        groups = dataset.supercategories.difference(labelled_names)
        class_ids = range(sum(name not in groups for name in dataset.names))
        if all(class_id in class_ids for class_id in names):
            names = {class_id: f"class{class_id}" for class_id in class_ids} | names
    mapping = match_classes(dataset, names)
    unpredicted = {name: name for name in labelled_names if name not in mapping.by_label_name}
    if unpredicted:
        message = "No record has an instance of these classes, so their labels count as missed: %s."
        log.warning(message, ", ".join(unpredicted))
    return replace(mapping, by_label_name=mapping.by_label_name | unpredicted)


def find_shared_names(first: dict[int, str], second: dict[int, str]) -> dict[int, str]:
    """Return the class names to use for two models of which one has none; otherwise {}."""
    named, other = (second, first) if _are_placeholders(first) else (first, second)
    if _are_placeholders(other) and len(other) in (0, len(named)) and named != other:
        log.warning("One model has no class names, so the two are compared by class id.")
        return named
    return {}


def _are_placeholders(names: dict[int, str]) -> bool:
    """Return whether all names are generated from their ids, as class0, class_0 or 0."""
    return all(re.fullmatch(rf"(class_?)?{class_id}", name) for class_id, name in names.items())


def _match_by_name(label_names: list[str], model_names: dict[int, str]) -> ClassMapping:
    distinct_names = set(map(_normalize_spaces, model_names.values()))
    variant_counts = Counter(map(normalize_name, distinct_names))

    def get_key(name: str) -> str:
        name = _normalize_spaces(name)
        # Case is significant only if it distinguishes two of the model's classes, as A and a.
        return name if variant_counts[normalize_name(name)] > 1 else normalize_name(name)

    names_by_key = {get_key(name): name for name in label_names}
    model_keys = {class_id: get_key(name) for class_id, name in model_names.items()}
    common_keys = names_by_key.keys() & model_keys.values()
    return ClassMapping(
        "name",
        {class_id: names_by_key[key] for class_id, key in model_keys.items() if key in common_keys},
        {name: names_by_key[get_key(name)] for name in label_names if get_key(name) in common_keys},
    )


def _normalize_spaces(name: str) -> str:
    """Replace each run of whitespace, such as a pasted no-break space, by one ASCII space."""
    return " ".join(name.split())


def _format_names(names: Iterable[str]) -> str:
    names = list(names)
    listing = ", ".join(names[:_MAX_LISTED_NAMES])
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return f"{listing} and {omitted_count} more" if omitted_count > 0 else listing
