"""Run the benchmarks of SECTIONS (default: all), and rewrite their tables in the docs."""

import time

import click

from benchmarks import (
    accuracy,
    analytics,
    assets,
    bucket,
    commands,
    families,
    gpu,
    host,
    library,
    maskrcnn,
    mosaics,
    propagation,
    server,
    standalone,
    tracking,
)
from benchmarks.peers import ROOT
from benchmarks.report import format_markdown, write_section

# Each function takes `smoke`, and yields a table. These need an otherwise idle machine.
TIMED_SECTIONS = {
    "library": library.measure_library,
    "variants": library.measure_variants,
    "outputs": library.measure_outputs,
    "commands": commands.measure_commands,
    "analytics": analytics.measure_analytics,
    "propagation": propagation.measure_propagation,
    "bucket": bucket.measure_bucket,
    "server": server.measure_server,
    "families": families.measure_families,
    "maskrcnn": maskrcnn.measure_maskrcnn,
    "host": host.measure_host,
}
UNTIMED_SECTIONS = {
    "memory": commands.measure_memory,
    "maskrcnn-memory": maskrcnn.measure_maskrcnn_memory,
    "host-memory": host.measure_host_memory,
    "accuracy": accuracy.measure_accuracy,
    "tracking": tracking.measure_tracking,
    "counting": analytics.measure_counting,
    "mosaics": mosaics.measure_mosaics,
    "standalone": standalone.measure_standalone,
}
SECTIONS = TIMED_SECTIONS | UNTIMED_SECTIONS


def export_timed_models() -> None:
    maskrcnn.get_models()
    for model_name in (*assets.TRAINED_MODELS, library.LARGER_MODEL, *families.IMAGE_COUNTS):
        assets.get_export(model_name)
    for model_name in assets.ULTRALYTICS_MODELS:
        assets.get_export(model_name, "int8")


@click.command(help=__doc__)
@click.argument("sections", nargs=-1, type=click.Choice(list(SECTIONS)))
@click.option(
    "--device",
    type=click.Choice(["cpu", "cuda"]),
    default="cpu",
    help="cuda prints the GPU's table, and writes nothing.",
)
@click.option("--smoke", is_flag=True, help="Use minimal inputs, and write nothing.")
@click.option("--export-only", is_flag=True, help="Only export the timed sections' models.")
def main(sections: tuple[str, ...], device: str, smoke: bool, export_only: bool) -> None:
    if export_only:
        export_timed_models()
        return
    if device == "cuda":
        click.echo(format_markdown(gpu.measure_gpu(smoke)))
        return
    for name in sections or SECTIONS:
        start_time = time.monotonic()
        table = list(SECTIONS[name](smoke))
        click.echo(f"\n{name} ({time.monotonic() - start_time:.0f} s)\n{format_markdown(table)}")
        if smoke:
            continue
        write_section(ROOT / "docs/benchmarks.md", name, table)
        if name == "library":
            write_section(ROOT / "README.md", name, library.summarize_library(table))


if __name__ == "__main__":
    main()
