defaults: [any]
peft: {peft_type: LORA, r: 8, lora_alpha: 16}
train:
  optimizer: {lr: 0.001}
