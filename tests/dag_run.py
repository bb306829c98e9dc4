"""One check of the DAG, for scripts/check-dag. It runs in Airflow's environment, not under pytest."""

import contextlib
import json
import sys
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

import pendulum

sys.path.insert(0, str(Path(__file__).parents[1] / "dags"))
from lfm_nightly import OUTPUT, dag, hourly_dag


def count_asset_events():
    from airflow.models.asset import AssetEvent
    from airflow.utils.session import create_session

    with create_session() as session:
        return session.query(AssetEvent).count()


def check_import():
    """Check that each task passes conf/cluster.conf as --conf options. No process is started."""

    class PopenCalled(BaseException):
        pass

    tasks = [*dag.tasks, *hourly_dag.tasks]
    assert [task.task_id for task in tasks] == ["retrain", "monitor", "refresh"]
    for task in tasks:
        with patch("subprocess.Popen", side_effect=PopenCalled) as popen, contextlib.suppress(PopenCalled):
            task.execute({})
        command = popen.call_args.args[0]
        assert command[command.index("spark.archives=dist/lfm-env.tar.gz#environment") - 1] == "--conf"
        assert "--properties-file" not in command
        assert Path(task.application).exists()
    print(f"checked import: on Airflow {version('apache-airflow')} each task builds its spark-submit command")


def check_refresh():
    event_count = count_asset_events()
    run = hourly_dag.test(logical_date=None)
    assert (run.state, count_asset_events()) == ("success", event_count + 1)
    assert Path(OUTPUT, "_refresh", "_SUCCESS").exists()
    print("checked refresh: the hourly DAG replaced the newest lists")


def check_run(scenario, first_date):
    run_date = first_date.add(days={"next": 1, "refused": 2}.get(scenario, 0)).to_date_string()
    event_count = count_asset_events()
    if scenario == "manual":
        run = dag.test(logical_date=None, run_conf={"run_date": run_date})
    else:
        run = dag.test(logical_date=pendulum.parse(run_date).add(days=1, hours=3))

    if scenario == "refused":  # its input has a fifth of the rows
        try_number = run.get_task_instance("retrain").try_number
        assert (run.state, try_number, count_asset_events()) == ("failed", 1, event_count)
        assert list(Path(OUTPUT, "refused").iterdir())
        print("checked refused: the gate failed the task, with no retry and no Asset event")
    else:
        assert (run.state, count_asset_events()) == ("success", event_count + 1)
        assert Path(OUTPUT, "_LATEST").read_text().strip() == run_date
        metadata = json.loads(Path(OUTPUT, "model", f"run_date={run_date}", "model.json").read_text())
        assert bool(metadata["warm_start_from"]) == (scenario == "next")
        assert Path(OUTPUT, "monitor", "_SUCCESS").exists() == (scenario == "next")
        print(f"checked {scenario}: published {run_date} after {len(metadata['losses'])} epochs")


if sys.argv[1] == "import":
    check_import()
elif sys.argv[1] == "refresh":
    check_refresh()
else:
    check_run(sys.argv[1], pendulum.parse(sys.argv[2]))
