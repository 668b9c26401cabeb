"""The scripts that are written without spaces between words."""

# By the usual length of a word in characters. Each is the inside of a character class, for the module `regex`.
UNSPACED = {
    2: r"\p{Han}\p{Yi}",
    3: r"\p{Hiragana}\p{Katakana}\p{Bopomofo}ー",
    5: r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}",
}
UNSPACED_CHARACTER = f"[{''.join(UNSPACED.values())}]"
