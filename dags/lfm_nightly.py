"""Retrain and monitor every night, and refresh the lists every hour. docs/airflow.md has the setup.

One task does the whole training run, because `lfm run` itself publishes only after its gate has passed. The Asset is
therefore updated only when there are new tables to read.
"""

import os
import re
from datetime import timedelta
from pathlib import Path
from typing import Any

import pendulum
from airflow.providers.apache.spark.operators.spark_submit import SparkSubmitOperator
from airflow.providers.common.compat.sdk import AirflowException, AirflowFailException
from airflow.sdk import DAG, Asset, Param
from airflow.timetables.trigger import CronTriggerTimetable

PROJECT_DIRECTORY = Path(os.environ.get("LFM_HOME") or Path(__file__).resolve().parents[1])  # contains jobs/ and conf/
INPUT = os.environ.get("LFM_INPUT", "/data/interactions")
OUTPUT = os.environ.get("LFM_OUTPUT", "/data/lfm").rstrip("/")
CONFIG = PROJECT_DIRECTORY / os.environ.get("LFM_CONFIG", "conf/nightly.toml")
SPARK_PROPERTIES = os.environ.get("LFM_SPARK_PROPERTIES")
CLUSTER_MODE = os.environ.get("LFM_DEPLOY_MODE") == "cluster"
TIMEZONE = os.environ.get("LFM_TIMEZONE", "UTC")  # of the schedule and of the run date
START_DATE = pendulum.datetime(2010, 1, 1, tz=TIMEZONE)
LISTS = Asset(f"{OUTPUT}/recommendations")


def resolve_run_date(dag_run: Any, requested_date: str | None) -> str:
    """Return `requested_date`, or else the day before the logical date or, if there is none, the trigger time."""
    timestamp = pendulum.instance(dag_run.logical_date or dag_run.run_after)
    return requested_date or timestamp.in_timezone(TIMEZONE).subtract(days=1).to_date_string()


def read_properties(file: Path) -> dict[str, str]:
    """Parse a file in the format of spark-defaults.conf."""
    text = re.sub(r"(?m)^[ \t]*[#!].*$", "", file.read_text(encoding="utf-8"))  # comments
    text = re.sub(r"\\\n[ \t]*", "", text)  # lines that a backslash continues
    return dict(re.findall(r"(?m)^[ \t]*([^\s=:]+)[ \t]*[=:]?[ \t]*(.*?)[ \t]*$", text))


class LFMOperator(SparkSubmitOperator):
    """An operator that does not retry invalid input (status 2) or a gate failure (status 3): both would recur."""

    def execute(self, context: Any) -> None:
        if SPARK_PROPERTIES:  # as --conf options, since --properties-file would replace spark-defaults.conf
            self.conf = read_properties(PROJECT_DIRECTORY / SPARK_PROPERTIES) | (self.conf or {})
        try:
            super().execute(context)
        except AirflowException as error:
            if re.search(r"(Error code is|spark exit code is): [23]\b", str(error)):
                raise AirflowFailException(str(error)) from error
            raise


def create_task(task_id: str, command: str, *arguments: str, **options: Any) -> LFMOperator:
    """Return a task that runs `lfm <command>` on INPUT and OUTPUT, with the additional `arguments`."""
    return LFMOperator(
        task_id=task_id,
        name=f"lfm {task_id}",
        conn_id="spark_default",
        application=str(PROJECT_DIRECTORY / "jobs" / f"{command}.py"),
        application_args=[
            *("--input", INPUT),
            *("--output", OUTPUT),
            *arguments,
            *("--config", CONFIG.name if CLUSTER_MODE else str(CONFIG)),
            *("--set", f"input.timezone={TIMEZONE}"),
        ],
        files=str(CONFIG) if CLUSTER_MODE else None,
        deploy_mode="cluster" if CLUSTER_MODE else None,
        durable=False,  # a retry resumes from the run's own checkpoint
        retry_delay=timedelta(minutes=5),
        **options,
    )


with DAG(
    "lfm_nightly",
    schedule=CronTriggerTimetable("0 3 * * *", timezone=TIMEZONE),
    start_date=START_DATE,
    catchup=False,
    max_active_runs=1,  # each run warm-starts from the previous one
    params={"run_date": Param(None, type=["null", "string"], format="date", description="The last day of data")},
    user_defined_macros={"run_date": resolve_run_date},
    doc_md=__doc__,
) as dag:
    run_date_arguments = ("--run-date", "{{ run_date(dag_run, params.run_date) }}")
    retrain = create_task("retrain", "run", *run_date_arguments, retries=2, outlets=[LISTS])
    retrain >> create_task("monitor", "monitor", *run_date_arguments, retries=2)

with DAG(
    "lfm_hourly",
    schedule=CronTriggerTimetable("30 * * * *", timezone=TIMEZONE),
    start_date=START_DATE,
    catchup=False,
    max_active_runs=1,
    doc_md=__doc__,
) as hourly_dag:
    # Without --run-date, the command reads every row and replaces the newest date. The next hour is its retry.
    create_task("refresh", "recommend", "--model", f"{OUTPUT}/model", retries=0, outlets=[LISTS])
