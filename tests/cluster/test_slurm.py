"""One job of launch/train.sbatch suffers each fault in turn. Each test also runs alone."""

import time
from contextlib import contextmanager

import pytest

from tests import tiny
from tests.cluster.runs import FAST_LINK, SLOW_LINK
from tests.helpers import ROOT


class BatchJob:
    def __init__(self, site, run):
        self.site, self.run = site, run
        script = run.folder.with_suffix(".sbatch")
        script.write_text((ROOT / "launch/train.sbatch").read_text().replace("#SBATCH --gpus-per-node=8\n", ""))
        sizes = ["--nodes=2", "--ntasks-per-node=1", "--cpus-per-task=1"]
        site.head.run("scancel", "--user=root")  # what an earlier test has left
        site.wait_until_idle()
        site.set_link_rate(SLOW_LINK)
        self.id = site.head.run("sbatch", "--parsable", *sizes, f"--output={run.log}", script, *run.words).strip()
        run.wait_for_start(1)

    def show(self, field):
        return self.site.head.run(
            "squeue", "--states=all", "--noheader", f"--jobs={self.id}", f"--Format={field}"
        ).strip()

    def set_time_limit(self, minutes):
        self.site.head.run("scontrol", "update", f"JobId={self.id}", f"TimeLimit={minutes}")

    def wait_for_state(self, *states):
        self.run.wait_until(lambda: self.show("State") in states)

    @contextmanager
    def surviving(self, saves_first):
        """After the fault inside, the job must come back by itself, and go on as the unbroken run did."""
        run = self.run
        starts, stops = run.said(" on 2 x cpu"), run.said("Stopped and saved")
        yield
        run.wait_for_start(starts + 1)
        assert (run.said("Stopped and saved") > stops) == saves_first, run.log.read_text()
        run.assert_on_course()


@pytest.fixture(scope="module")
def job(site, new_run):
    job = BatchJob(site, new_run("batch"))
    yield job
    site.head.run("scancel", "--user=root")


def test_the_time_limit(job):
    with job.surviving(saves_first=True):
        job.set_time_limit(5)  # so the warning is due
        job.wait_for_state("PENDING")
        job.set_time_limit(600)


def test_a_requeue(job, site):
    with job.surviving(saves_first=True):
        site.head.run("scontrol", "requeue", job.id)


def test_pre_emption(job, site):
    with job.surviving(saves_first=True):
        site.head.run("srun", "--partition=urgent", "--nodes=3", "--exclusive", "true")


def test_a_cut_link(job, site):
    hangs = job.run.said("(faults.timeout)")
    with job.surviving(saves_first=False):
        site.hosts["node2"].cut_link()
        job.run.wait_until(lambda: job.run.said("(faults.timeout)") > hangs)
        site.hosts["node2"].mend_link()


def test_a_dead_node(job, site):
    with job.surviving(saves_first=False):
        site.hosts["node2"].lose_power()
    assert job.show("NodeList") == "node[1,3]"
    site.boot("node2")


def test_sigint_as_from_the_stop_button_of_wandb_is_final(job, site):
    restarts = job.show("RestartCnt")
    site.head.run("scancel", "--signal=INT", job.id)
    job.wait_for_state("FAILED", "PENDING")
    assert (job.show("State"), job.show("RestartCnt")) == ("FAILED", restarts)
    assert job.run.saved_step() == tiny.last_step(job.run.folder)
    job.run.assert_on_course()


def test_scancel_is_final_and_plain_srun_finishes_the_run(site, new_run):
    job = BatchJob(site, new_run("cancelled"))
    site.head.run("scancel", job.id)
    job.wait_for_state("CANCELLED", "PENDING")
    time.sleep(3)  # for a requeue to show
    assert job.show("State") == "CANCELLED" and job.run.said("Stopped and saved")

    site.set_link_rate(FAST_LINK)
    said = site.head.run("srun", "--nodes=2", "--ntasks=2", "python", "-m", "bertscale", "train", *job.run.words)
    assert said.count(" on 2 x cpu") == said.count("Resuming from step") == 1
    job.run.assert_finished_as_unbroken()
