answers: {Sci/Tech: Technology}
templates:
  - "{{ text }}\nIn which section of a newspaper would this stand: {{ answers | join(', ') }}?\nSection:"
  - "Give the topic of the news story, one of: {{ answers | reverse | join(', ') }}.\nStory: {{ text }}\nTopic:"
  - "Article: {{ text }}\nIs this article about {{ answers[1:] | join(', ') }} or {{ answers[0] }}?\nAnswer:"
