"""Whole-process times by command and data shape: `python -m benchmarks.end_to_end [commands] [shapes] [scale]`."""

import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks import generate
from benchmarks.commands import build_set_options, parse_stage_seconds, select_sections
from benchmarks.processes import BIN_DIRECTORY, Result, run_process, run_workload
from benchmarks.results import publish_table

WORK_DIRECTORY = generate.SCRATCH_DIRECTORY / "end-to-end"
SHAPE_HEADER = ["Shape", "Users × items", "Engine", "Fit, s", "Top-10, s", "Whole process, s", "Peak GB"]


def time_command(command: str, *arguments: object, warm_cache: bool = True) -> Result:
    """Run an `lfm` command in a subprocess. Return the result of `run_process`, with `stage_seconds` added."""
    result = run_process([sys.executable, "-m", "lfm_spark", command, *arguments], warm_cache)
    stage_seconds = parse_stage_seconds(result["output"])
    print(command, *arguments, f"{result['process_seconds']:.1f} s", stage_seconds, flush=True)
    return result | {"stage_seconds": stage_seconds}


def write_changed_history(train_path: Path) -> Path:
    """Write a copy of the rows in which 1% of the users lack one row, and return its path."""
    table = pq.read_table(train_path)
    users = table["user_id"].to_numpy()
    first_items = table.filter(users % 100 == 0).group_by("user_id").aggregate([("item_id", "min")])
    removed_items = pc.take(first_items["item_id_min"], pc.index_in(users, first_items["user_id"])).fill_null(-1)
    path = WORK_DIRECTORY / "changed.parquet"
    pq.write_table(table.filter(table["item_id"].to_numpy() != removed_items.to_numpy()), path, row_group_size=1 << 20)
    return path


def write_timestamped_history(train_path: Path) -> Path:
    """Write a copy of the rows with random timestamps in 2024, and return its path."""
    table = pq.read_table(train_path)
    timestamps = 1_704_067_200 + np.random.default_rng(0).integers(366 * 86_400, size=len(table))
    path = WORK_DIRECTORY / "timed.parquet"
    pq.write_table(table.append_column("timestamp", [timestamps]), path, row_group_size=1 << 20)
    return path


def time_all_commands(shape: str) -> dict[str, float]:
    """Return the process seconds of each command, by row label."""
    train_path = generate.ensure_dataset(shape) / "train"
    output_directory = WORK_DIRECTORY / "commands" / shape
    output = ("--output", output_directory)
    paths = ("--input", train_path, *output)
    model = ("--model", output_directory / "model")
    changed_paths = ("--input", write_changed_history(train_path), *output)
    commands = {
        "`run`": ("run", *paths),
        "`train`": ("train", *paths),
        "`recommend`": ("recommend", *model, *paths),
        "… for 1% of the users": ("recommend", *model, *changed_paths, "--set", "recommend.only_changed=true"),
        "`predict`": ("predict", *model, *paths),
        "`similar`": ("similar", *model, *output),
        "`explain`": ("explain", *model, *paths),
        "`evaluate`": ("evaluate", *paths),
    }
    if shape == "100k":
        commands["`compare`, without ALS"] = ("compare", *paths, "--set", "compare.methods=lfm,popular,usercf,itemcf")
        commands["`tune`, 2 trials"] = ("tune", *paths, "--set", "tune.trials=2")
        # An unmeasured pass compiles the kernels. Tuning compiles one for each factor count that it tries.
        for arguments in commands.values():
            time_command(*arguments)
        commands["`negatives`, on Spark"] = ("negatives", *paths)
    return {label: time_command(*arguments)["process_seconds"] for label, arguments in commands.items()}


def time_run_variants(shape: str) -> dict[str, float]:
    """Return the process seconds of the other ways to execute `lfm run`, by row label."""
    paths = ("--input", generate.ensure_dataset(shape) / "train", "--output", WORK_DIRECTORY / "variants" / shape)
    spark_submit = (BIN_DIRECTORY / "spark-submit", "--driver-memory", "8g", "jobs/run.py")
    python_arguments = {"dataset": shape, "output_directory": str(WORK_DIRECTORY / "python")}
    results = {
        "`run` with an empty Numba cache": time_command("run", *paths, warm_cache=False),
        "`run` with early stopping": time_command("run", *paths, "--set", "validation.split=random"),
        "`run` by `spark-submit`": run_process([*spark_submit, *paths]),
        "The steps of `run` in Python": run_workload("run_python_pipeline", python_arguments),
    }
    return {label: result["process_seconds"] for label, result in results.items()}


def benchmark_commands() -> None:
    small_seconds = time_all_commands("100k")
    large_seconds = time_all_commands("10m")
    small_seconds |= time_run_variants("100k")
    large_seconds |= time_run_variants("10m")
    rows = [
        [label, f"{seconds:.1f}", f"{large_seconds[label]:.1f}" if label in large_seconds else ""]
        for label, seconds in small_seconds.items()
    ]
    publish_table("commands", ["Seconds", "100k rows", "10M rows"], rows)


def time_shape(label: str, shape: str, input_path: Path, settings: Sequence[str] = ()) -> list[str]:
    """Time `lfm run`, and return a row under `SHAPE_HEADER`."""
    paths = ("--input", input_path, "--output", WORK_DIRECTORY / "shapes" / label)
    result = time_command("run", *paths, *build_set_options(settings))
    stage_seconds = result["stage_seconds"]
    engine_match = re.search(r"engine: (\w+)", result["output"])
    return [
        label,
        f"{generate.SHAPES[shape]['user_count']:,} × {generate.SHAPES[shape]['item_count']:,}",
        engine_match[1] if engine_match else "spark",
        f"{stage_seconds['load'] + stage_seconds['train']:.1f}",
        f"{stage_seconds['top-N'] + stage_seconds['write lists']:.1f}",
        f"{result['process_seconds']:.1f}",
        f"{result['peak_gb']:.1f}",
    ]


def benchmark_shapes() -> None:
    rows = []
    for label in ("10m", "10m, timed", "uuids", "skewed", "100-items", "3-each", "2m-items"):
        shape = label.partition(",")[0]
        input_path = generate.ensure_dataset(shape) / "train"
        settings = []
        if shape == "2m-items":
            users_path = WORK_DIRECTORY / "sampled_users.parquet"
            pq.write_table(pq.read_table(input_path, columns=["user_id"])[:2000], users_path)
            settings.append(f"recommend.users={users_path}")
        if "timed" in label:
            input_path = write_timestamped_history(input_path)
        rows.append(time_shape(label, shape, input_path, settings))
        publish_table("shapes", SHAPE_HEADER, rows, label_columns=3)


def benchmark_scale() -> None:
    row = time_shape("100m", "100m", generate.ensure_dataset("100m") / "train")
    publish_table("scale", SHAPE_HEADER, [row], label_columns=3)


SECTIONS = {"commands": benchmark_commands, "shapes": benchmark_shapes, "scale": benchmark_scale}

if __name__ == "__main__":
    shutil.rmtree(WORK_DIRECTORY, ignore_errors=True)
    WORK_DIRECTORY.mkdir(parents=True)
    for run_section in select_sections(SECTIONS):
        run_section()
