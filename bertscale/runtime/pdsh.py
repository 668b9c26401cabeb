"""Getting a word through `deepspeed --hostfile` unchanged. It starts ranks with pdsh, whose remote shell parses it."""

import re


def quote_for_pdsh(word: str) -> str:
    """Return what to give `deepspeed` so that the ranks get `word`. It still needs quoting for the local shell."""
    word = word.replace("%", "%%")  # pdsh would put the host's name for %h
    if " " in word:  # DeepSpeed wraps such a word in double quotes, and escapes those inside it, but nothing else
        return re.sub(r"[\\$`]", r"\\\g<0>", word)
    escaped = re.sub(r"[^\w@%+=:,./\n-]", r"\\\g<0>", word)
    return escaped.replace("\n", "'\n'")  # after a backslash it would vanish
