"""Saves checkpoints and ultralytics' own results for them. Runs in the peers' environment.

Each model gets NAME.pt, NAME.npz (an input and the export-mode outputs) and NAME.json (the
instances of each of the images).
"""

import json
from pathlib import Path

import cv2
import numpy as np
import torch
import ultralytics
import yaml
from ultralytics.nn import tasks
from ultralytics.utils.torch_utils import prepare_qat
from ultralytics_worker import YOLO, serialize_instances

CONFIG_DIRECTORY = Path(ultralytics.__file__).parent / "cfg/models"
CLASS_NAMES = ["washer", "nut", "bolt"]
IMAGE_SIZE = 128
EMBEDDING_CHANNELS = 512
# With these, about one class score in a hundred exceeds 0.25.
LOGIT_MEAN = -4.5
LOGIT_STD = 1.5


def list_segmentation_configs():
    """Return each configuration with an instance segmentation head, at its first scale."""
    configs = {}
    for path in sorted(CONFIG_DIRECTORY.rglob("*.yaml")):
        config = yaml.safe_load(path.read_text())
        head_name = config["head"][-1][2] if "head" in config else ""
        if "Segment" in head_name and not head_name.startswith("Semantic"):
            configs[path.stem] = config | {"scale": next(iter(config.get("scales", [""])))}
    # YOLO12's l and x scales have a residual gain. This is the l scale at the size of the n scale.
    yolo12 = configs["yolo12-seg"]
    configs["yolo12l-seg"] = yolo12 | {"scale": "l", "scales": {"l": yolo12["scales"]["n"]}}
    return configs


def read_batch(image_paths, size):
    images = np.stack([cv2.resize(cv2.imread(path), size)[..., ::-1] for path in image_paths])
    return torch.from_numpy(images).permute(0, 3, 1, 2).contiguous() / 255


def spread_class_scores(layer, inputs, logits):
    """A forward hook that gives a class branch's last layer the chosen logit statistics."""
    gain = LOGIT_STD / logits.std()
    offset = LOGIT_MEAN - gain * (logits - layer.bias[:, None, None]).mean()
    if hasattr(layer, "logit_scale"):
        layer.logit_scale += gain.log()
    else:
        layer.weight *= gain
    layer.bias.fill_(offset)


def create_model(config, images):
    """Return a model with seeded weights, real BatchNorm statistics, and instances in `images`."""
    torch.manual_seed(0)
    is_yoloe = config["head"][-1][2].startswith("YOLOE")
    model_class = tasks.YOLOESegModel if is_yoloe else tasks.SegmentationModel
    model = model_class(config, nc=len(CLASS_NAMES), verbose=False).train()
    model.names = dict(enumerate(CLASS_NAMES))
    head = model.model[-1]
    if is_yoloe:
        if not Path("without-classes.pt").exists():
            torch.save({"model": model}, "without-classes.pt")
        model.set_classes(CLASS_NAMES, torch.randn(1, len(CLASS_NAMES), EMBEDDING_CHANNELS))
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
            torch.nn.init.uniform_(layer.weight, 0.1, 0.3)
            torch.nn.init.normal_(layer.bias, 0, 0.3)
        if getattr(layer, "gamma", None) is not None:
            torch.nn.init.uniform_(layer.gamma, 0.5, 1)
    # With the statistics of smooth images alone, it would amplify other inputs without bound.
    noise = [torch.rand(1, 3, side, side) for side in (4, 16)]
    noise = [torch.nn.functional.interpolate(image, images.shape[2:]) for image in noise]
    model(torch.cat([images, *noise]))
    model.eval()
    score_layers = head.cv4 if is_yoloe else [branch[-1] for branch in head.cv3]
    hooks = []
    for layer in score_layers:
        layer.bias.zero_()
        hooks.append(layer.register_forward_hook(spread_class_scores))
    model(images)
    for hook in hooks:
        hook.remove()
    return model


def save_model(model, name, images, image_size=IMAGE_SIZE):
    train_args = {"task": "segment", "imgsz": image_size}
    torch.save({"model": model, "train_args": train_args}, f"{name}.pt")
    head = model.model[-1]
    head.export = True
    np.savez(name, images, *model.float()(images))
    head.export = False


def save_instances(name, image_paths, conf=0.25):
    model = YOLO(f"{name}.pt")
    # YOLOE's default is NMS across classes, and that of the other models is not.
    options = {"retina_masks": True, "agnostic_nms": False, "conf": conf, "verbose": False}
    instances = [serialize_instances(model.predict(path, **options)[0]) for path in image_paths]
    Path(f"{name}.json").write_text(json.dumps(instances))


@torch.no_grad()
def save_families(image_paths, predicted_names, conf):
    """Also saves NAME.fused.pt, as after the library's fuse(), for each of `predicted_names`."""
    scene_images = read_batch(image_paths, (IMAGE_SIZE, IMAGE_SIZE))
    test_images = read_batch(image_paths[:2], (128, 64))
    for name, config in list_segmentation_configs().items():
        model = create_model(config, scene_images).half()
        save_model(model, name, test_images)
        if name not in predicted_names:
            continue
        if hasattr(model, "pe"):
            model.model[-1].fuse(torch.nn.functional.normalize(model.pe, dim=2))
        torch.save({"model": model.fuse(verbose=False)}, f"{name}.fused.pt")
    for name in predicted_names:
        save_instances(name, image_paths, conf)


def save_other_tasks(config_names):
    for name in config_names:
        torch.save({"model": YOLO(f"{name}.yaml").model}, f"{name}.pt")


@torch.no_grad()
def save_quantized(checkpoint_path, image_paths, image_size):
    """Save qat.pt, prepared as train(quantize=8) prepares a model, and its scales.npy."""
    model = YOLO(checkpoint_path).model.float()
    images = read_batch(image_paths, (image_size, image_size))
    prepare_qat(model, [images], lambda batch: batch)
    save_model(model.eval().half(), "qat", images[:1], image_size)
    np.save("scales", [layer.amax / 127 for layer in model.modules() if hasattr(layer, "amax")])
    save_instances("qat", image_paths)
