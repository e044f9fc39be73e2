defaults: [any]
peft: {peft_type: IA3}
unlikelihood_loss: 1.0
train:
  optimizer: {lr: 0.01}
