import json
import re

import pytest

from tests.helpers import bertscale
from tests.monitor.stand_in import KEY


def test_the_workspace_is_saved_with_its_four_sections(server):
    done = bertscale("dashboard", "entity=team", "project=berts")

    (view,) = server.sent("UpsertView2")
    assert (view["entityName"], view["projectName"], view["displayName"]) == ("team", "berts", "bertscale")
    sections = json.loads(view["spec"])["section"]["panelBankConfig"]["sections"]
    assert [section["name"] for section in sections] == ["Quality", "Optimisation", "Speed", "Health"]
    patterns = [panel["config"].get("metricRegex") for panel in sections[0]["panels"]]
    for key in "eval/wiki/mlm_loss", "eval/wiki/mlm_accuracy", "train/tokens/wiki":
        assert sum(bool(re.search(pattern, key)) for pattern in filter(None, patterns)) == 1
    assert done.stdout.startswith(f"{server.url}/team/berts?nw=")
    assert KEY not in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("fault", "message"),
    [("no key", "Run `wandb login`"), ("offline", "WANDB_MODE=online"), ("refused", "did not save the workspace")],
)
def test_a_failure_is_a_short_message(server, monkeypatch, fault, message):
    if fault == "no key":
        monkeypatch.delenv("WANDB_API_KEY")
    elif fault == "offline":
        monkeypatch.setenv("WANDB_MODE", "offline")
    else:
        server.status = 401
    done = bertscale("dashboard", "entity=team", check=False)

    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr and KEY not in done.stderr
    assert not server.sent("UpsertView2")
