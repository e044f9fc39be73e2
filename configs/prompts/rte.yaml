answers: {entailment: "True", not_entailment: "False"}
templates:
  - "{{ premise }}\nQuestion: {{ hypothesis }} True or False?\nAnswer:"
  - "Text: {{ premise }}\nClaim: {{ hypothesis }}\nGoing by the text alone, is the claim True or False?\nAnswer:"
  - "{{ premise }}\nIt follows from this that \"{{ hypothesis }}\" True or False?\nAnswer:"
