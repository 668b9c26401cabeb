"""Labels that differ only in how Unicode stores an accent look the same, and are one label."""

import unicodedata
from dataclasses import replace

from bertscale.finetune.kind import Item
from bertscale.finetune.reading.tagged import Sentence
from bertscale.finetune.sequences import TextItem


class LabelForms:
    """It gives each label the form in which it was first met, so data that has one form keeps it."""

    def __init__(self) -> None:
        self._first_forms: dict[str, str] = {}

    def unify(self, item: Item) -> Item:
        if isinstance(item, TextItem) and isinstance(item.label, str):
            return replace(item, label=self._first_form(item.label))
        if isinstance(item, TextItem) and isinstance(item.label, tuple):
            return replace(item, label=tuple(dict.fromkeys(map(self._first_form, item.label))))
        if isinstance(item, Sentence):
            entities = [entity._replace(label=self._first_form(entity.label)) for entity in item.entities]
            plain_tags = item.plain_tags and list(map(self._first_form, item.plain_tags))
            return replace(item, entities=entities, plain_tags=plain_tags)
        return item

    def _first_form(self, label: str) -> str:
        return self._first_forms.setdefault(unicodedata.normalize("NFC", label), label)
