defaults: [linear]
step: 0.0
