"""Evaluation against gold labels. No other package reads score-only labels."""

# The values of summary.json's status other than "ok".
STATUS_DESCRIPTIONS = {
    "collapsed": "predicted one class for all rows",
    "no_signal": "had too little signal in the prompts' answers",
    "fallback": "delivered an encoder from before the last round",
    "incomplete": "never predicted some class, or had missing replies",
    "underfit": "could not fit the prompts' labels",
    "unverified": "could not be distinguished from chance",
}

# The keys of summary.json's "test".
MODEL_DESCRIPTIONS = {
    "prompt_raw": "the prompts, uncalibrated",
    "prompt_initial": "the prompts before co-training",
    "distilled": "encoder, distilled from them",
    "encoder_zero_shot": "encoder's untrained NLI head",
    "prompt_model": "the prompts after any rounds",
    "cotrained": "encoder, co-trained: not used",
    "encoder": "the delivered classifier",
    "combined": "classifier and prompt model",
    "ceiling_prompt_model": "trained on GOLD labels",
    "ceiling_encoder": "trained on GOLD labels",
}
