defaults: [any]
model: microsoft/deberta-large-mnli
