# The paper's recorded GPT-3 outputs for rte, cb and trec. They bring their own texts and prompts.
_target_: cotrain.RecordedGPT3
