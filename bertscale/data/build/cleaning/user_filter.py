"""A function of the user's, named in `filters=` as module:function, which keeps, drops or rewrites a document."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bertscale.errors import UserError
from bertscale.readers.corpus import Document, make_document
from bertscale.readers.decoding import is_unicode
from bertscale.user_code import describe_failure, load_function


class FilterInput(NamedTuple):
    """This is all that the function sees of a document."""

    text: str
    fields: Mapping[str, Any]  # the other fields of its record, if it has any


class UserFilter:
    def __init__(self, name: str) -> None:
        self._name = name
        self._function = load_function(name, "filters")

    def apply(self, document: Document) -> Document | None:
        """Return the document, or what it has become, or None if it is dropped."""
        try:
            result = self._function(FilterInput(document.text, document.fields))
        except (Exception, SystemExit) as error:
            raise self._failure(document, f"raised {describe_failure(error)}") from error
        if result is None or isinstance(result, bool | np.bool_):
            return document if result else None
        if not isinstance(result, str):
            expected = "True to keep a document, False or None to drop it, or its new text"
            raise self._failure(document, f"returned a value of type {type(result).__name__}. Return {expected}")
        if not is_unicode(result):
            raise self._failure(document, "returned text that is not valid Unicode")
        rewritten = make_document(result, document.place, document.fields)
        return rewritten if rewritten.paragraphs else None

    def _failure(self, document: Document, what: str) -> UserError:
        return UserError(f"{document.place}: the filter {self._name} {what}. The text starts {document.text[:60]!r}.")
