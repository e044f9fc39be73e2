# A linear model on word and character n-grams.
_target_: cotrain.NgramView
_defaults_: cotrain.views.ngram.settings.NgramSettings
