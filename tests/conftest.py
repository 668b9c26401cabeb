import os
import signal
from pathlib import Path

import pytest

from bertscale.cli import _limit_spinning
from tests.ranks import Ranks

pytest_plugins = ["tests.gcs", "tests.s3"]

# Nothing under test may reach a hosted service.
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "AWS_EC2_METADATA_DISABLED": "true"}
os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "NO_GCE_CHECK": "true"}
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# Only the ranks of tests/gpu see a GPU: the other tests start more ranks than a machine may have devices.
os.environ.setdefault("BERTSCALE_TEST_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "0,1"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported, which torch and DeepSpeed may do

# A background job ignores Ctrl-C, and one under nohup a hang-up. The tests' processes must not inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

_limit_spinning()  # or torch's idle threads would take a core from the tests beside them

collect_ignore = ["cluster"]  # `make cluster-test` names that folder itself

# What `make test-quick` runs, as the beginnings of test ids under tests/. None is long or needs real data.
QUICK = [
    "test_cli.py",
    "test_files.py",
    "test_locks.py",
    "config/",
    "readers/",
    "text/test_vocab.py",
    "data/test_order.py",
    "data/test_pairs.py",
    "data/test_shards.py",
    "data/test_twins.py",
    "pipelines/test_shard.py::test_examples_are_the_documents_own_tokens",
    "pipelines/test_shard.py::test_every_record_is_used_or_counted",
    "model/test_fast_path.py::test_attention_with_dropout_equals_the_formula",
    "model/test_fast_path.py::test_cross_entropy_in_place_equals_torch",
    "model/test_transformers_parity.py::test_a_modernbert_that_transformers_saved",
    "train/test_divergence.py",
    "train/test_parity.py::test_training_equals_plain_torch[2-",
    "train/test_resume.py::test_a_run_resumes_when_the_model_that_it_started_from_is_gone",
    "train/test_resume.py::test_more_steps_extend_a_finished_run",
    "pretrain/test_plan.py::test_a_plan_foretells_the_parameters_tokens_and_flops_of_the_run",
    "pretrain/test_plan.py::test_a_plan_needs_no_shards",
    "finetune/test_bad_input.py",
    "finetune/test_metrics.py",
    "finetune/test_readers.py",
    "finetune/test_runs.py::test_a_resumed_run_ends_as_one_never_stopped",
    "finetune/test_windows.py",
    "monitor/test_alerts.py",
    "monitor/test_console.py",
    "monitor/test_report.py",
    "monitor/test_run.py",
]


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(config, items):
    """Mark the quick tests. An entry that names none is refused, or a renamed test would leave the tier unseen."""
    unused = set(QUICK)
    for item in items:
        entries = {entry for entry in QUICK if item.nodeid.startswith(f"tests/{entry}")}
        if entries and "real_data" not in item.fixturenames and not item.get_closest_marker("long"):
            item.add_marker(pytest.mark.quick)
            unused -= entries
    runs_whole_tier = config.option.markexpr == "quick" and config.args_source is not config.ArgsSource.ARGS
    if unused and runs_whole_tier:
        raise pytest.UsageError(f"QUICK in tests/conftest.py names no test by: {', '.join(sorted(unused))}")


@pytest.fixture(scope="session")
def real_data():
    """The folder of public corpora and tasks, which is not part of the project."""
    folder = Path(os.environ.get("BERTSCALE_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"no real corpora at {folder}: set BERTSCALE_TEST_DATA")
    return folder.resolve()


@pytest.fixture(scope="session")
def ranks():
    """`ranks(2).each(function, ...)` calls a function on two ranks of one process group."""
    started = {}

    def get(size):
        if size not in started or not started[size].in_step:
            started[size] = Ranks(size)
        return started[size]

    yield get
    for group in started.values():
        group.close()
