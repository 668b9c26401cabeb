"""Small tokenizers of each published design, built and saved by the classes of `transformers`."""

import json
import string

import tokenizers
import transformers

WORDS = ["we", "saw", "it", "in", "one", "day", "of", "rain", "good", "bad", "so", "where"]
WORDS += ["Anna", "Bo", "Oslo", "New", "York"]
_CHARACTERS = string.ascii_letters + string.digits + ".,?(</>é東京"


def roberta(**settings):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=["<s>", "<pad>", "</s>", "<unk>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([f"{word} {word}" for word in WORDS], trainer)
    model = json.loads(backend.to_str())["model"]
    vocab = model["vocab"] | {"<mask>": len(model["vocab"])}
    mask = tokenizers.AddedToken("<mask>", lstrip=True, special=True)
    return transformers.RobertaTokenizer(vocab, list(map(tuple, model["merges"])), mask_token=mask, **settings)


def _unigram_vocab(special, word_score):
    pieces = [(f"▁{word}", word_score) for word in WORDS] + [(character, -6.1) for character in "▁" + _CHARACTERS]
    return [*((token, 0.0) for token in special), *pieces, ("<mask>", 0.0)]


def xlm_roberta(word_score=-3.3):
    return transformers.XLMRobertaTokenizer(_unigram_vocab(["<s>", "<pad>", "</s>", "<unk>"], word_score))


def camembert():
    special = ["<s>NOTUSED", "<pad>", "</s>NOTUSED", "<unk>", "<unk>NOTUSED", "<s>", "</s>"]
    return transformers.CamembertTokenizer(vocab=_unigram_vocab(special, -3.3))


def _wordpiece_vocab(special):
    characters = sorted(set(_CHARACTERS.lower()))
    tokens = [*special, *map(str.lower, WORDS), *characters, *(f"##{character}" for character in characters)]
    return {token: index for index, token in enumerate(tokens)}


def distilbert():
    return transformers.DistilBertTokenizer(_wordpiece_vocab(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]))


def mpnet():
    """It is WordPiece in RoBERTa's frame."""
    return transformers.MPNetTokenizer(_wordpiece_vocab(["<s>", "<pad>", "</s>", "[UNK]", "<mask>"]))


DESIGNS = {
    "roberta": roberta,
    "roberta with a space first": lambda: roberta(add_prefix_space=True),
    "xlm-roberta": xlm_roberta,
    "camembert": camembert,
    "distilbert": distilbert,
    "mpnet": mpnet,
}


def save(design, folder):
    DESIGNS[design]().save_pretrained(folder)
    return str(folder)


def change_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
