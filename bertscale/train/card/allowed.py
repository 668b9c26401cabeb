"""The settings and scores that a model card may show. Whatever is not listed here stays out of it."""

import re
from typing import Any

_NAME = r"[^./]+"  # of a phase or a set, as the user chose it
_OF_A_PHASE = "steps|epochs|batch_size|initial_batch_size|batch_warmup_steps|lr|warmup|schedule|decay|mask_rate"

# These hold a number, or one of a few fixed words.
_SETTINGS = re.compile(
    "|".join(
        [
            "seed|task|max_length|stride|max_answer_length|null_threshold|threshold|class_weights|holdout",
            r"checkpoint\.keep_best",
            rf"(train|phases\.{_NAME})\.({_OF_A_PHASE})",
            rf"(model|phases\.{_NAME})\.global_rope_theta",
            rf"(phases\.{_NAME}\.)?(mixture_exponent|mixture\.{_NAME}\.weight)",
            r"model\.(frequency_bias|scaled_init|matching_head|[a-z_]*dropout[a-z_]*)",
            r"objective\.(masks|mask_rate|pairs|match_weight)",
            r"optimizer\.(name|lr|beta1|beta2|eps|weight_decay|clip)",
            r"distillation\.(weight|temperature)",
        ]
    )
)

# The scores of each file of minimal pairs, and of each dev set outside GLUE, are left out: they bear a file's name.
_PRETRAINING_SCORES = re.compile(
    rf"(?!minimal_pairs/)({_NAME}/)?(loss|(mlm|nsp)_(loss|accuracy)|examples)|minimal_pairs/(accuracy|pairs)"
)
_TASK_SCORES = re.compile(
    r"(micro_|macro_|has_answer_|no_answer_)?"
    r"(accuracy|f1|precision|recall|matthews|pearson|spearman|exact_match|loss|examples)"
    r"(_matched|_mismatched)?"
)


def allowed_settings(identity: dict[str, Any]) -> dict[str, Any]:
    settings = {key: value for key, value in identity.items() if _SETTINGS.fullmatch(key) and value is not None}
    if _TASK_SCORES.fullmatch(identity.get("best_by", "")):
        settings["best_by"] = identity["best_by"]
    return settings


def allowed_scores(evaluation: dict[str, float], is_fine_tuned: bool) -> dict[str, float]:
    allowed = _TASK_SCORES if is_fine_tuned else _PRETRAINING_SCORES
    return {name: score for name, score in evaluation.items() if allowed.fullmatch(name)}
