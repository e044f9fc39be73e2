defaults: [local]
model: bigscience/T0_3B
