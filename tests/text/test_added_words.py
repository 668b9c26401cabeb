import pytest
from transformers import AutoTokenizer

from bertscale import api
from bertscale.text.added_words import old_pieces, pieces
from bertscale.text.tokenizer import load_tokenizer
from tests.helpers import BERT_TINY, MODERNBERT
from tests.text import stock_tokenizers
from tests.text.corpora import documents, write
from tests.text.vocabularies import ids_of, train

WORDS = ["governess", "Remdesivir", "Zürichsee", "Достоевский", "IL-6", "Guillain-Barré", "retz"]
TEXTS = [
    "I met the governess, and she met the  governess.",
    "Remdesivir\nRemdesivir\n\n governess\tgoverness (governess)",
    "By the Zürichsee, (Zürichsee) Достоевский had IL-6, IL-60 and Guillain-Barré's. (Guillain-Barré)",
    "The governesses ate pretzels.",
]
PLAIN = "A return to the government of Zürich, with IL-60.\n    Nothing here is new."
RELATIVES = [pytest.param(f"FacebookAI/{name}-base", marks=pytest.mark.long) for name in ("roberta", "xlm-roberta")]


@pytest.fixture(scope="module", params=[MODERNBERT, *RELATIVES, "bpe", "unigram"])
def folders(request, tmp_path_factory):
    """A base, and the same with WORDS."""
    folder = tmp_path_factory.mktemp("words")
    base = request.param
    if "/" not in base:
        train(folder, [*documents(20), PLAIN, PLAIN + "."], f"algorithm={base}", "size=500", "lowercase=false")
        base = str(folder / "tokenizer")
    api.vocab(base=base, add=write(folder / "words.txt", "\n".join(WORDS)), output=folder / "wider")
    return base, str(folder / "wider")


def test_transformers_gives_back_the_text_around_a_new_word(folders):
    base, wider = map(AutoTokenizer.from_pretrained, folders)
    ours = load_tokenizer(folders[1])
    for text in TEXTS:
        ids = ids_of(wider, text)
        assert wider.decode(ids) == base.decode(ids_of(base, text))
        assert ids == ours.backend.encode(text, add_special_tokens=False).ids
    for word in WORDS:
        assert ids_of(wider, f"the {word}")[-1] >= len(base)
    for word in WORDS[:4]:
        assert len(ids_of(wider, word)) == 1
        assert ids_of(wider, f"the {word}")[:-1] == ids_of(base, "the")
    assert wider(PLAIN, f"a {base.mask_token}").input_ids == base(PLAIN, f"a {base.mask_token}").input_ids


def test_old_ids_stay_also_when_words_are_added_twice(folders):
    base, wider = map(load_tokenizer, folders)
    widest = wider.with_words([*WORDS, "governesses"])
    assert widest.tokens[: wider.size] == wider.tokens
    assert wider.tokens[: base.size] == base.tokens
    assert {widest.decode([index]).strip() for index in range(wider.size, widest.size)} == {"governesses"}
    assert len(pieces(widest.backend, "governesses")) == 1
    assert widest.extends(wider) and widest.extends(base)


def test_a_new_token_knows_the_pieces_that_its_embedding_starts_from(folders):
    base, wider = (load_tokenizer(folder).backend for folder in folders)
    for text in (" Zürichsee", "Zürichsee", " Guillain-Barré"):
        [token] = wider.encode(text, add_special_tokens=False).ids
        expected = base.encode(text, add_special_tokens=False).ids
        assert old_pieces(base, wider, wider.id_to_token(token)) == expected


def test_a_word_is_decoded_as_the_tokenizer_normalizes_it(tmp_path):
    train(tmp_path, ["text"], "algorithm=bpe", "language=tr")
    api.vocab(base=tmp_path / "tokenizer", add=write(tmp_path / "words", "IL-6\nIrmak\n"), output=tmp_path / "wider")
    wider = AutoTokenizer.from_pretrained(tmp_path / "wider")
    ids = ids_of(wider, "a IL-6 IRMAK")
    assert (len(ids), wider.decode(ids)) == (3, "a \u0131l-6 \u0131rmak")


def test_the_words_that_were_skipped_are_named(tmp_path):
    words = write(tmp_path / "words.txt", "The\nremdesivir\n##ing\nRemdesivir\n")
    assert api.vocab(base=BERT_TINY, add=words, output=tmp_path / "v").splitlines() == [
        f"Added 1 tokens to the 30,522 of {BERT_TINY}: {tmp_path / 'v'}",
        "Skipped 2 of the 4 words, as each has a token already: The, ##ing",
        "Skipped 1 of the 4 words, as each is read as an earlier one: Remdesivir",
    ]


def test_sentencepieces_bpe_finds_a_new_word_beside_punctuation(tmp_path):
    stock_tokenizers.mmbert().save_pretrained(tmp_path / "base")
    api.vocab(base=tmp_path / "base", add=write(tmp_path / "words", "harbour\nC++\n"), output=tmp_path / "wider")
    base, wider = (AutoTokenizer.from_pretrained(tmp_path / name) for name in ("base", "wider"))
    assert wider.tokenize("we harbour, (harbour) C++.") == [
        "▁we",
        "▁harbour",
        ",",
        "▁",
        "(",
        "harbour",
        "<0x29>",
        "▁C++",
        ".",
    ]
    assert wider.tokenize("we saw, harbours unharbour") == base.tokenize("we saw, harbours unharbour")
    widest = load_tokenizer(str(tmp_path / "wider")).with_words(["quay"])
    assert widest.backend.encode("quay, harbour,", add_special_tokens=False).tokens == ["▁quay", ",", "▁harbour", ","]
    assert all(widest.extends(load_tokenizer(str(tmp_path / name))) for name in ("base", "wider"))
