"""Which way a metric improves, where its name leaves no doubt."""

import re
from typing import Literal

_LOWER = re.compile(
    r".*loss(es)?|err(ors?)?|perplexity|ppl|r?ms[l]?e|mae|s?mape|nll|[wc]er|eer|fid|lpips|bp[bcd]|ce|bce|xent"
    r"|crossentropy|kld?|brier|regret|cost"
)
_HIGHER = re.compile(
    r"acc(uracy)?\d*|f1|auc|auroc|bleu|rouge\w*|precision|recall|m?iou|map|psnr|ssim|ndcg|mrr|r2|rewards?|returns?"
)


def direction(name: str) -> Literal["min", "max"] | None:
    """Gives "min" for `val_loss` or `eval/WER`, "max" for `top1_accuracy`, and None for `score` or `neg_mse`."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).lower()
    spaced = re.sub(r"cross[\W_]*entropy", "crossentropy", spaced)
    spaced = re.sub(r"neg(ative)?[\W_]*log[\W_]*likelihood", "nll", spaced)
    words = re.findall(r"[a-z0-9]+", spaced)
    if spaced.startswith("-") or {"neg", "negative", "negated", "minus", "inv", "inverse"} & set(words):
        return None
    if any(_LOWER.fullmatch(word) or re.fullmatch(r"loss\d+", word) for word in words):
        return "min"
    return "max" if any(map(_HIGHER.fullmatch, words)) else None
