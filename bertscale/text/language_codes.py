"""The several codes that one language goes by."""

import re

from iso639 import Lang
from iso639.exceptions import DeprecatedLanguageValue, InvalidLanguageValue


def codes_of(tag: str) -> list[str]:
    """List the codes for a tag such as ru, rus, pt-BR or cmn_Hans, the closest first. An unknown one has none.

    They are its own in ISO 639-1 and 639-3, and then those of its macrolanguage: zh stands in for cmn.
    """
    code = re.split("[-_]", tag.lower())[0]
    try:
        language = Lang(code)
    except DeprecatedLanguageValue as retired:  # Wikipedia still has sh, and Java iw
        return [code, *codes_of(retired.change_to)] if retired.change_to else [code]
    except InvalidLanguageValue:
        return []
    related = filter(None, [language, language.macro()])
    return [each for one in related for each in (one.pt1, one.pt3) if each] or [code]
