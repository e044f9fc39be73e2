answers: {"False": "No", "True": "Yes"}
templates:
  - "{{ passage }}\nQuestion: {{ question }}? Yes or No?\nAnswer:"
  - "Read the passage, then reply Yes or No.\nPassage: {{ passage }}\nQuestion: {{ question }}?\nAnswer:"
  - "I wonder: {{ question }}?\nHere is what I found: {{ passage }}\nSo is it Yes or No?\nAnswer:"
