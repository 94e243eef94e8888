"""A whole command on images in an S3 bucket, against the same images on disk."""

from benchmarks import assets
from benchmarks.report import Table, format_with_ratio
from benchmarks.timing import compare_commands
from tests.s3_server import start_s3_server
from tests.support import BIN

_IMAGE_COUNT = 1000
# Below the model's 640, which keeps the section short. It makes downloading a larger fraction.
_IMAGE_SIZE = 448
# The machine drifts by more between two runs than downloading costs.
_REPEAT_COUNT = 3


def measure_bucket(smoke: bool) -> Table:
    yield ["Source", "Seconds", "Peak MB"]
    directory = assets.get_image_directory(2 if smoke else _IMAGE_COUNT)
    model = assets.get_export(assets.DEFAULT_MODEL)
    flags = ["--model", model, "--device", "cpu", "--imgsz", _IMAGE_SIZE, "--save", "json"]
    with start_s3_server() as server:
        url = server.upload_directory(directory, "images")
        variables = [f"{name}={value}" for name, value in server.environment.items()]
        commands = [
            ["env", *variables, BIN / "segrun", source, *flags] for source in (directory, url)
        ]
        disk_usage, bucket_usage = compare_commands(
            commands, repeat_count=1 if smoke else _REPEAT_COUNT
        )
    for label, usage in (("Disk", disk_usage), ("Bucket", bucket_usage)):
        seconds = format_with_ratio(usage.seconds, disk_usage.seconds, digits=1)
        yield [label, seconds, f"{usage.peak_megabytes:.0f}"]
