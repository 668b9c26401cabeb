"""One baseline for `bertscale shard`, run by benchmarks/sharding.py with the baseline's own Python.

Prints the CPU seconds that the work took, not counting imports.
"""

import sys
import time


def google(sentences: str, tokenizer: str, output: str) -> float:
    from bert import create_pretraining_data as script

    files = [f"--input_file={sentences}", f"--output_file={output}", f"--vocab_file={tokenizer}/vocab.txt"]
    script.FLAGS(["", *files, "--max_seq_length=128", "--dupe_factor=10"])
    start = time.process_time()
    script.main(None)
    return time.process_time() - start


def datasets_map(jsonl: str, tokenizer: str, output: str) -> float:
    import datasets
    import tokenizers

    fast = tokenizers.Tokenizer.from_file(f"{tokenizer}/tokenizer.json")

    def encode(batch: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        return {"input_ids": [encoding.ids for encoding in fast.encode_batch_fast(batch["text"])]}

    start = time.process_time()
    corpus = datasets.Dataset.from_json(jsonl, cache_dir=output)
    corpus.map(encode, batched=True, remove_columns=corpus.column_names)
    return time.process_time() - start


if __name__ == "__main__":
    name, *paths = sys.argv[1:]
    baseline = {"google": google, "datasets": datasets_map}[name]
    seconds = baseline(*paths)
    print(seconds)
