"""Reading a model card, and running the code that a page shows."""

import contextlib

from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def read_card(folder):
    return ModelCard.load(folder / "README.md")


def run_python(markdown, folder):
    """Run each block of Python in `folder`, apart from the others. Return the names that the last one defined."""
    blocks = [token.content for token in MARKDOWN.parse(markdown) if token.info == "python"]
    assert blocks
    with contextlib.chdir(folder):
        for block in blocks:
            names = {}
            exec(block, names)
    return names


def run_example(folder):
    return run_python(read_card(folder).text, folder)["predict"]
