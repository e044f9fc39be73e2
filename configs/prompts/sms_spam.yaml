answers: {ham: personal}
templates:
  - "Text message: {{ text }}\nIs this message personal or spam?\nAnswer:"
  - "My phone got this: \"{{ text }}\"\nIs it spam or personal?\nAnswer:"
  - "Label the SMS as personal or spam.\nSMS: {{ text }}\nLabel:"
