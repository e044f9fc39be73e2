mode: partial
recipe: robust
baseline: none
seed: 0
device: auto
dtype: auto
run_dir: run
data_dir: null
cache_dir: cache
dataset:
  name: file
  path: tickets.csv
  test_path: tickets.csv
  hub: null
  text: []
  label: gold
  labels:
  - delivery
  - billing
  descriptions: {}
  question: null
  limit: 1500
  test_limit: null
  sample_seed: 0
prompts:
  templates:
  - '{{ input }} Which team?'
  answers: {}
  count: null
  only: null
  shots: 0
  related_share: 0.25
selection:
  label_model:
    _target_: cotrain.selection.Confidence
    by_class: true
    min_share: 0.01
  adapter:
    _target_: cotrain.selection.CutStatistic
    by_class: true
    neighbours: 20
  encoder:
    _target_: cotrain.selection.CutStatistic
    by_class: true
    neighbours: 20
  validation: 0.0
  redraw: false
  prompt_vote: 0.5
  encoder_vote: 1.0
lm:
  _target_: cotrain.lm.endpoint.Endpoint
  model: mock
  base_url: http://127.0.0.1:41165/v1
  api_key_env: null
  revision: ''
  max_requests: 6000
  concurrency: 32
  timeout: 120
  retries: 6
  backoff: 0.5
  max_failure_rate: 0.2
  max_characters: 8000
  top_logprobs: 20
  spare_tokens: 12
  thinking_tokens: 2048
  extra_body: {}
label_model:
  _target_: cotrain.views.label_model.LabelModelView
  activation: log
  calibration: checked
  anchor: 0.1
  train:
    _target_: cotrain.views.training.Training
    optimizer:
      _target_: torch.optim.AdamW
      _partial_: true
      lr: 0.01
      weight_decay: 0.005
      fused: true
    batch_size: 64
    epochs: 10
    min_steps: 200
    max_steps: 2000
    warmup: 0
    decay: true
    clip: null
    balance: 1.0
    check_every: null
    keep_best: false
    patience: null
adapter:
  _target_: cotrain.views.tuned.TunedView
  peft:
    peft_type: PROMPT_TUNING
    num_virtual_tokens: 20
  calibration: checked
  token_loss: 1.0
  unlikelihood_loss: 0.0
  micro_batch_tokens: null
  gradient_checkpointing: false
  train:
    _target_: cotrain.views.training.Training
    optimizer:
      _target_: torch.optim.AdamW
      _partial_: true
      lr: 3.0
      weight_decay: 0.0
    batch_size: 8
    epochs: 2
    min_steps: 60
    max_steps: 120
    warmup: 0
    decay: true
    clip: 1.0
    balance: 1.0
    check_every: 40
    keep_best: true
    patience: null
encoder:
  _target_: cotrain.views.encoder.view.EncoderView
  model: sentence-transformers/all-MiniLM-L6-v2
  pooling: null
  trained_layers: null
  max_tokens: 256
  keep_nli_head: true
  new_head_lr: 0.005
  embedding_penalty: 0.3
  train:
    _target_: cotrain.views.training.Training
    optimizer:
      _target_: torch.optim.AdamW
      _partial_: true
      lr: 2.0e-05
      weight_decay: 0.01
      fused: true
    batch_size: 32
    epochs: 3
    min_steps: 300
    max_steps: 5000
    warmup: 0.1
    decay: true
    clip: null
    balance: 0.5
    check_every: null
    keep_best: false
    patience: null
schedule:
  _target_: cotrain.schedule.listed
  coverages:
  - 1.0
  rounds: null
