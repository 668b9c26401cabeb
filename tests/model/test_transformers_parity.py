"""With the same weights, our encoders compute what `transformers` computes."""

import numpy as np
import pytest
import torch
import transformers

from bertscale.model.fill_mask import MaskFiller, load_masked_model
from bertscale.model.folder import open_model
from bertscale.model.names import stored_parameters
from bertscale.pretrain.batches import collate
from bertscale.text.tokenizer import load_tokenizer
from tests import oracle, tiny
from tests.helpers import BERT_BASE, BERT_TINY, MODERNBERT
from tests.model.stock import LIKE_BERT, MAX_LENGTH, save_stock

TEXT = (
    "The harbour was quiet before dawn, and the ferry waited for its first passengers. A keeper walked along the "
    "pier, counted the boats, and wrote their names in a damp notebook. Nobody had told him why it mattered. "
)


def prose(tokenizer, lengths):
    """Examples of real words: on random ids a trained model's gradients are huge, and mostly rounding."""
    examples = tiny.make_examples(lengths, tokenizer=tokenizer)
    words = np.resize(tokenizer.backend.encode(TEXT, add_special_tokens=False).ids, len(examples.input_ids))
    examples.masked_labels[:] = words[examples.masked_indices]
    ordinary = np.isin(examples.input_ids, tokenizer.ordinary_ids)
    examples.input_ids[ordinary] = words[ordinary]
    return examples


def assert_same(source, examples):
    ours, theirs = load_masked_model(open_model(str(source)), next_sentence=True), oracle.load(source)
    batch, inputs = collate(examples, ours.next_sentence), oracle.padded(examples, theirs)
    expected = theirs(**inputs)
    expected.loss.backward()
    mlm = (expected.prediction_logits if ours.next_sentence else expected.logits)[inputs["labels"] >= 0]
    wanted = {"mlm": mlm} | ({"nsp": expected.seq_relationship_logits} if ours.next_sentence else {})

    with torch.no_grad():
        torch.testing.assert_close(ours.logits(batch), wanted, atol=1e-4, rtol=1e-4)
    losses = {name: score.loss / batch.num_targets()[name] for name, score in ours(batch).items()}
    for name, labels in batch.labels().items():
        torch.testing.assert_close(
            losses[name], torch.nn.functional.cross_entropy(wanted[name], labels), atol=1e-4, rtol=0
        )
    sum(losses.values()).backward()
    gradients = {name: parameter.grad for name, parameter in stored_parameters(ours).items()}
    assert {theirs.get_parameter(name) for name in gradients} == set(theirs.parameters())
    wanted_gradients = {name: theirs.get_parameter(name).grad for name in gradients}
    torch.testing.assert_close(gradients, wanted_gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("source", [BERT_TINY, BERT_BASE])
def test_a_published_bert_gives_the_same_logits_losses_and_gradients(source):
    assert_same(source, prose(load_tokenizer(source), [37, 5, 64, 12]))


def test_modernbert_base_gives_the_same_past_its_local_window():
    assert_same(MODERNBERT, prose(load_tokenizer(MODERNBERT), [150, 9]))


@pytest.mark.parametrize(("layers", "every"), [(2, 3), (3, 2), (1, 1)])
def test_a_modernbert_that_transformers_saved_gives_the_same(tmp_path, layers, every):
    """Its last layer is local in the first case, and global in the others."""
    shape = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24, "initializer_range": 0.3}
    ids = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
    config = transformers.ModernBertConfig(
        vocab_size=61,
        num_hidden_layers=layers,
        global_attn_every_n_layers=every,
        local_attention=6,
        local_rope_theta=50.0,
        **shape,
        **ids,
    )
    torch.manual_seed(0)
    transformers.ModernBertForMaskedLM(config).save_pretrained(tmp_path)
    assert_same(tmp_path, tiny.make_examples([24, 5, 13]))


@pytest.mark.parametrize("model_type", LIKE_BERT)
def test_a_relative_of_bert_that_transformers_saved_gives_the_same(tmp_path, model_type):
    assert_same(save_stock(tmp_path, model_type), tiny.make_examples([MAX_LENGTH, 5, 13]))


@pytest.mark.parametrize("source", [BERT_TINY, MODERNBERT])
def test_masks_are_filled_as_the_pipeline_fills_them(source):
    texts = ["The capital of France is [MASK].", "She [MASK] the door and [MASK] out."]
    filler = MaskFiller.load(open_model(source))
    found = filler.fill([filler.encode(text) for text in texts], top_k=3)
    one, two = transformers.pipeline("fill-mask", source, top_k=3, dtype=torch.float32)(texts)
    for ours, theirs in zip([*found[0], *found[1]], [one, *two], strict=True):
        assert [fill["score"] for fill in ours] == pytest.approx([fill["score"] for fill in theirs], abs=1e-4)
        assert [fill["token"] for fill in ours] == [fill["token_str"].strip() for fill in theirs]
