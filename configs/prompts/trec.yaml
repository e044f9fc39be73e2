answers: {human: person}
templates:
  - "Question: {{ text }}\nWhat kind of answer does the question ask for: {{ answers | join(', ') }}?\nKind:"
  - "Sort questions by the type of their answer, which is one of: {{ answers | reverse | join(', ') }}.\nQuestion: {{ text }}\nType:"
  - "Someone asks \"{{ text }}\"\nOptions: {{ answers | sort | join(', ') }}.\nWhich option are they looking for?\nOption:"
