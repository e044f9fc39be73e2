path: tickets.csv
text: body
labels: [delivery, billing, account]
