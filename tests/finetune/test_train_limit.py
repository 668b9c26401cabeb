from tests.finetune import made_up


def test_a_limit_samples_the_whole_file_alike_for_every_seed(model, tmp_path):
    rows = [{"text": f"we saw {number}", "label": "early" if number < 100 else "late"} for number in range(200)]
    rows.append({"text": "rain", "label": "rare"})
    files = {"train_file": made_up.write_jsonl(tmp_path / "train.jsonl", rows), "holdout": 0}
    whole = made_up.prepared(model(), **files)
    first, second = (made_up.prepared(model(), train_limit=20, seed=seed, **files) for seed in (0, 1))

    assert first.train.items == second.train.items
    assert len({item.text for item in first.train.items}) == len(first.train.encoded.examples) == 20
    assert 5 <= sum(item.label == "late" for item in first.train.items) <= 15
    assert first.head.labels == ("early", "late", "rare")
    assert first.identity != whole.identity
    assert made_up.prepared(model(), train_limit=1000, **files).train.items == whole.train.items
