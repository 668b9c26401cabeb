"""Starting the ranks through ssh: by `bertscale launch`, and by `deepspeed --hostfile` with pdsh."""

import os
import pty
import shlex

import pytest

from tests import tiny
from tests.cluster.runs import FAST_LINK, SLOW_LINK


def in_a_terminal(host, line):
    """Run a line of shell, and return the end of the terminal whose closing hangs it up."""
    terminal, device = pty.openpty()
    host.start("setsid", "--ctty", "bash", "-c", line, stdin=device, stdout=device, stderr=device)
    os.close(device)
    return terminal


@pytest.mark.parametrize(
    ("launcher", "command", "name"),
    [("bertscale launch", "train", "run(1);%h$HOME"), ("deepspeed", "--module bertscale train", "plain")],
    ids=["bertscale", "deepspeed"],
)
def test_a_lost_terminal_saves_and_stops_a_job_but_not_one_under_nohup(
    site, new_run, tmp_path, launcher, command, name
):
    run = new_run(name)
    (tmp_path / "hostfile").write_text("node1 slots=1\nnode2 slots=1\n")
    words = [*launcher.split(), "--hostfile", str(tmp_path / "hostfile"), *command.split(), *run.words]
    command = f"{shlex.join(words)} >> {shlex.quote(str(run.log))} 2>&1"

    def has_ended():
        return not any("--module bertscale" in host.commands() for host in site.hosts.values())

    site.set_link_rate(SLOW_LINK)
    terminal = in_a_terminal(site.head, f"{command}; exit")
    run.wait_for_start(1)
    os.close(terminal)
    lost_at = tiny.last_step(run.folder)
    run.wait_until(has_ended)
    assert run.saved_step() == tiny.last_step(run.folder) < lost_at + 10
    run.assert_on_course()

    terminal = in_a_terminal(site.head, f"nohup {command} & wait")
    run.wait_for_start(2)
    os.close(terminal)
    run.wait_for_progress()
    assert not has_ended()
    site.set_link_rate(FAST_LINK)
    run.wait_until(has_ended)
    run.assert_finished_as_unbroken()
