defaults: [any]
model: cross-encoder/nli-deberta-v3-base
