answers: {entailment: "True", contradiction: "False", neutral: Neither}
templates:
  - "{{ premise }}\nQuestion: {{ hypothesis }}. True, False or Neither?\nAnswer:"
  - "Text: {{ premise }}\nClaim: {{ hypothesis }}\nGoing by the text alone, is the claim True, False or Neither?\nAnswer:"
  - "{{ premise }}\nThe speaker believes that \"{{ hypothesis }}\". True, False or Neither?\nAnswer:"
