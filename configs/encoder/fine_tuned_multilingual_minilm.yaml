defaults: [fine_tuned_minilm]
model: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
