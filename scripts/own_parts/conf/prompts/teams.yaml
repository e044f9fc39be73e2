answers: {delivery: shipping}
templates:
  - "Ticket: {{ body }}\nIs it about {{ answers | join(' or ') }}?\nAnswer:"
