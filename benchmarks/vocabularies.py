"""Time and memory of each `bertscale vocab algorithm=`, and how finely its vocabulary cuts text that it did not see.

    python benchmarks/vocabularies.py FILE.jsonl.gz ...

Every twentieth document is held out. The baseline is the Unigram trainer of `tokenizers`, on the same words.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import tokenizers
from sharding import measure, texts_of


def characters_per_token(tokenizer: tokenizers.Tokenizer, texts: list[str]) -> float:
    encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    return sum(map(len, texts)) / sum(map(len, encodings))


def train_baseline(ours: tokenizers.Tokenizer, texts: list[str], size: int) -> tokenizers.Tokenizer:
    baseline = tokenizers.Tokenizer(tokenizers.models.Unigram())
    baseline.normalizer = ours.normalizer
    baseline.pre_tokenizer = ours.pre_tokenizer
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.UnigramTrainer(
        vocab_size=size, initial_alphabet=alphabet, max_piece_length=64, show_progress=False
    )
    baseline.train_from_iterator(texts, trainer)
    return baseline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--size", type=int, default=16_000)
    options = parser.parse_args()
    texts = list(texts_of(options.files))
    held_out = texts[::20]
    del texts[::20]
    with tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder, "corpus.jsonl")
        corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        for algorithm in ("wordpiece", "bpe", "unigram"):
            output = Path(folder, algorithm)
            settings = [f"algorithm={algorithm}", f"size={options.size}", "lowercase=true"]
            cost = measure("vocab", f"input={corpus}", f"output={output}", *settings)
            tokenizer = tokenizers.Tokenizer.from_file(str(output / "tokenizer.json"))
            fit = characters_per_token(tokenizer, held_out)
            print(f"{algorithm}: {cost.cpu:.0f} CPU s, {cost.peak_mb:.0f} MB, {fit:.2f} characters per token")
    start = time.process_time()
    baseline = train_baseline(tokenizer, texts, options.size)
    seconds = time.process_time() - start
    print(f"baseline: {seconds:.0f} CPU s, {characters_per_token(baseline, held_out):.2f} characters per token")


if __name__ == "__main__":
    main()
