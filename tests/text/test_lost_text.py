import re

import pytest

from bertscale import api
from bertscale.text.encoding import CorpusEncoder
from bertscale.text.lost_text import LostTextCounter
from bertscale.text.tokenizer import wordpiece
from tests.text.vocabularies import COMPOSED, DECOMPOSED, PERSIAN, THAI, TURKISH, texts_of

SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


@pytest.mark.parametrize(
    ("sentences", "settings", "expected"),
    [
        (["a aa,\ta", "", "a"], {}, {"all": 6}),
        (["", "a xyz,a", "a", "xyz [UNK]"], {}, {"all": 15, "not_in_vocabulary": 11}),
        (["a" * 100, "a " + "a" * 101 + ",a"], {}, {"all": 204, "in_long_runs": 101}),
        (["a\u200ca x\u200dy \0\ufffd"], {}, {"all": 8, "joiners": 2, "not_in_vocabulary": 2, "invisible": 2}),
        (["a\u0941 a\u0301"], {}, {"all": 4, "marks": 1}),
        (["\u00e9 e\u0301"], {"strip_accents": False}, {"all": 3, "in_other_form": 2, "unnormalized": 1}),
        (["\u0131"], {}, {"all": 1, "turkish_letters": 1}),
        (["\u0131"], {"do_lower_case": False}, {"all": 1}),
    ],
)
def test_each_character_is_counted_under_its_cause(sentences, settings, expected):
    tokenizer = wordpiece([*SPECIALS, "a", "##a", ",", "\u00e9", "\u0131"], settings)
    encoder = CorpusEncoder(tokenizer)
    counter = LostTextCounter(encoder, tokenizer.unk_id)
    counter.add(sentences, *encoder.encode(sentences)[:2])
    assert counter.counts == expected


def share_of(path, is_lost):
    runs = " ".join(texts_of(path)).split()
    return sum(map(is_lost, runs)) / sum(map(len, runs))


@pytest.mark.parametrize(
    ("trained_on", "sharded", "remedy", "lost"),
    [
        (THAI, THAI, "algorithm=bpe", share_of(THAI, lambda run: len(run) * (len(run) > 100))),
        (PERSIAN, PERSIAN, "algorithm=unigram", share_of(PERSIAN, lambda run: run.count("\u200c"))),
        (TURKISH, TURKISH, "language=tr", 0),
        (DECOMPOSED, DECOMPOSED, "normalize=nfc", 0),
        (
            COMPOSED,
            DECOMPOSED,
            "normalize=nfc",
            share_of(DECOMPOSED, lambda run: len(run.strip(".")) * (not run.isascii())),
        ),
    ],
    ids=["thai", "persian", "turkish", "decomposed", "two forms"],
)
def test_one_warning_names_the_setting_that_mends_the_loss(tmp_path, caplog, trained_on, sharded, remedy, lost):
    def run(name, *options):
        caplog.clear()
        summary = api.vocab(*options, input=trained_on, output=tmp_path / name)
        of_vocab = [message for message in caplog.messages if "of the characters" in message]
        shards = tmp_path / f"{name} shards"
        api.shard(input=sharded, output=shards, tokenizer=tmp_path / name, pair_task="none", dupe_factor=1, holdout=0)
        return summary, of_vocab, api.inspect(data=shards, format="json")

    summary, of_vocab, report = run("plain")
    [warning] = report["warnings"]
    assert remedy in warning
    assert report["lost_rate"] == pytest.approx(lost)
    assert f"{lost:.2%} of characters lost" in api.inspect(data=tmp_path / "plain shards")
    if trained_on == sharded:
        assert of_vocab == [warning]
        assert re.search(r"(\S+) of characters lost", summary)[1] == f"{lost:.2%}"

    _, of_vocab, report = run("mended", remedy)
    assert (of_vocab, report["warnings"], report["lost_rate"]) == ([], [], 0)
