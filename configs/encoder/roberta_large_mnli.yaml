defaults: [any]
model: FacebookAI/roberta-large-mnli
