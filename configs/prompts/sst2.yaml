templates:
  - "Review: {{ text }}\nIs the review negative or positive?\nAnswer:"
  - "A critic wrote \"{{ text }}\"\nIs the critic's opinion of the film positive or negative?\nAnswer:"
  - "Give the sentiment of the sentence, negative or positive.\nSentence: {{ text }}\nSentiment:"
