"""The peer of training.py: `transformers`' `BertForPreTraining` in a bare loop, given every advantage.

It has fused AdamW and our allocator settings. Its batches are made before the clock starts, from a step's examples
sorted by length, and each is padded only to its own longest. It prints rows like those of metrics.jsonl.
"""

import json
import sys
import time
from collections.abc import Iterator

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from bertscale.config.compose import compose
from bertscale.config.train import TrainConfig
from bertscale.data.examples import Examples
from bertscale.data.manifest import load_shard_tokenizer, read_manifest
from bertscale.data.order import ExampleStream
from bertscale.train import hardware
from bertscale.train.feed import num_passes


def padded(examples: Examples, device: torch.device) -> dict[str, torch.Tensor]:
    lengths = np.diff(examples.offsets)
    labels = np.full(len(examples.input_ids), -100)
    labels[examples.masked_indices] = examples.masked_labels

    def grid(flat: np.ndarray, fill: int) -> torch.Tensor:
        return pad_sequence(list(torch.tensor(flat).long().split(lengths.tolist())), True, fill)

    position = torch.arange(max(lengths))
    batch = {
        "input_ids": grid(examples.input_ids, 0),
        "labels": grid(labels, -100),
        "attention_mask": position < torch.tensor(lengths)[:, None],
        "token_type_ids": (position >= torch.tensor(examples.first_length)[:, None]).long(),
        "next_sentence_label": torch.tensor(examples.next_sentence_label).long(),
    }
    return {name: tensor.to(device) for name, tensor in batch.items()}


def steps(config: TrainConfig) -> Iterator[list[Examples]]:
    """The examples of each of our steps, sorted by length and cut into as many micro-batches."""
    for number, phase in enumerate(config.all_phases().values()):
        stream = ExampleStream(phase.data, read_manifest(phase.data).train, seed=[config.seed, number])
        passes = num_passes(phase.batch_size, 1, int(phase.micro_batch_size))
        for step in range(phase.steps):
            examples = stream.read(step * phase.batch_size, (step + 1) * phase.batch_size)
            yield [examples.take(rows) for rows in np.array_split(np.argsort(-np.diff(examples.offsets)), passes)]


def main(variant: list[str], config: TrainConfig) -> None:
    device = hardware.local_device()
    sizes = {name: value for name, value in vars(config.model).items() if type(value) is int}
    shape = transformers.BertConfig(vocab_size=load_shard_tokenizer(config.data).size, **sizes)
    shape._attn_implementation = "eager" if "eager" in variant else "sdpa"
    model = transformers.BertForPreTraining(shape).to(device, torch.bfloat16 if "bf16" in variant else torch.float32)
    forward = torch.compile(model) if "compile" in variant else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    for parts in steps(config):
        batches = [padded(examples, device) for examples in parts]
        started = time.perf_counter()
        for batch in batches:
            with torch.autocast(device.type, torch.bfloat16, enabled="autocast" in variant):
                loss = forward(**batch).loss / len(batches)
            loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        norm.clone().item()  # waits for the device
        rate = sum(len(examples.input_ids) for examples in parts) / (time.perf_counter() - started)
        print(json.dumps({"perf/tokens_per_second": rate, "perf/memory_gb": hardware.peak_memory(device) / 1e9}))


if __name__ == "__main__":
    main(sys.argv[1].split("+"), compose(TrainConfig, "train", ["output=unused", *sys.argv[2:]]))
