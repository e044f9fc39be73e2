# Task-independent templates, built from the class names, dataset.descriptions and dataset.question.
templates:
  - |
    {{ input }}

    {{ question or "Which category does this text belong to?" }}
    Options:
    {% for answer in answers %}- {{ answer }}{{ descriptions[loop.index0] and ": " ~ descriptions[loop.index0] }}
    {% endfor %}Reply with one option and nothing else.
    Answer:
  - |
    {{ question or "What is the text below?" }} Choose one of:
    {%- for answer in answers | reverse %} {{ answer }}{{ descriptions[loop.revindex0] and " (" ~ descriptions[loop.revindex0] ~ ")" }}{{ "." if loop.last else "," }}{% endfor %} Give only your choice.

    Text: {{ input }}

    Choice:
  - |
    Classify the text.{{ question and " " ~ question }}
    {% for answer in answers %}{{ descriptions[loop.index0] and '"' ~ answer ~ '" means: ' ~ descriptions[loop.index0] ~ "\n" }}{% endfor %}
    "{{ input }}"

    Which label fits best: {{ answers[1:] | join(", ") }} or {{ answers[0] }}? Write just the label.
    Label:
