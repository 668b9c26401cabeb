"""A number far beyond any machine is refused with its limit, before it can take memory or time."""

import pytest

from bertscale import api

TRAIN = "train data=absent output=absent"


@pytest.mark.parametrize(
    ("command", "setting", "limit"),
    [
        (TRAIN, "train.batch_size", 2**20),
        (f"{TRAIN} recipe=two_phase phases.long.data=absent", "phases.long.batch_size", 2**20),
        (TRAIN, "model.num_hidden_layers", 2**10),
        (TRAIN, "model.hidden_size", 2**16),
        (TRAIN, "model.intermediate_size", 2**18),
        (TRAIN, "model.max_position_embeddings", 2**20),
        ("finetune task=sst2 init=./absent data=absent output=absent", "train.batch_size", 2**20),
        ("predict init=./absent text=a", "batch_size", 2**20),
        ("vocab input=absent output=absent", "size", 10**7),
        ("shard input=absent output=absent tokenizer=absent", "dupe_factor", 10**5),
        ("shard input=absent output=absent tokenizer=absent", "workers", 2**12),
    ],
)
def test_a_huge_setting_is_refused_with_its_limit(command, setting, limit):
    name, *words = command.split()
    with pytest.raises(api.UserError, match=rf"{setting}=.*{limit}"):
        getattr(api, name)(*words, f"{setting}=1e12")
