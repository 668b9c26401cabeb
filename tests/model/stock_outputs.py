"""What stock `transformers` makes of exported folders. As a script, it runs under another version of that library."""

import json
import sys

import transformers

MASKED_TEXT = "we saw {} in one day"
PAIR = {"text": "one day of rain", "text_pair": "we saw it"}


def stock_outputs(masked_folder, regression_folder):
    """The two classes' names, the weights that they miss or do not know, and what their pipelines give."""
    masked, masked_report = transformers.AutoModelForMaskedLM.from_pretrained(masked_folder, output_loading_info=True)
    regression, regression_report = transformers.AutoModelForSequenceClassification.from_pretrained(
        regression_folder, output_loading_info=True
    )
    fill = transformers.pipeline("fill-mask", masked_folder, top_k=3)
    fills = fill(MASKED_TEXT.format(fill.tokenizer.mask_token))
    score = transformers.pipeline("text-classification", regression_folder, function_to_apply="none")(PAIR)["score"]
    return {
        "version": transformers.__version__,
        "classes": [type(masked).__name__, type(regression).__name__],
        "faults": [
            str(name) for report in (masked_report, regression_report) for part in report.values() for name in part
        ],
        "max_length": fill.tokenizer.model_max_length,
        "fill_scores": [guess["score"] for guess in fills],
        "pair_score": score,
    }


if __name__ == "__main__":
    print(json.dumps({name: stock_outputs(*folders) for name, folders in json.loads(sys.argv[1]).items()}))
