# The tasks, teachers and variants of recipe_study.py, as overrides for `cotrain run`.
seeds: [0, 1, 32]

teachers:
  small: lm=flan_t5_small
  base: lm=flan_t5_base
  gpt3: lm=gpt3_recorded encoder=roberta_large_mnli

# What makes recipe=authors use the same prompts and the same encoder. With gpt3 it runs unchanged.
authors: >-
  recipe=authors prompts.shots=0 prompts.count=null encoder.pooling=null encoder.trained_layers=0
  encoder.max_tokens=256 encoder.new_head_lr=0.005

tasks:  # `authors` adds to the overrides above
  rte, recorded: {teachers: [gpt3], run: dataset=rte}
  cb, recorded: {teachers: [gpt3], run: dataset=cb}
  rte: {teachers: [small, base], run: dataset=rte dataset.limit=2000 dataset.test_limit=1000}
  cb: {teachers: [small, base], run: dataset=cb}
  trec: {teachers: [small, base], run: dataset=trec dataset.limit=2000 dataset.test_limit=1000}
  agnews: {teachers: [small, base], run: dataset=agnews dataset.limit=2000 dataset.test_limit=1000}
  sst2: {teachers: [small, base], run: dataset=sst2 dataset.limit=2000 dataset.test_limit=1000}
  sms_spam: {teachers: [small, base], run: dataset=sms_spam dataset.limit=2000 dataset.test_limit=1000}
  demo: {teachers: [small, base], run: dataset=demo}
  trec, as a file:
    teachers: [base]
    run: >-
      dataset=file dataset.path={data}/trec/train.jsonl dataset.test_path={data}/trec/test.jsonl dataset.label=label
      dataset.text=text dataset.labels=[description,entity,abbreviation,human,number,location] dataset.test_limit=500
  sms_spam, as a file:
    teachers: [base]
    run: >-
      dataset=file dataset.path={data}/sms_spam/train.jsonl dataset.test_path={data}/sms_spam/test.jsonl
      dataset.label=label dataset.text=text dataset.labels=[ham,spam] dataset.test_limit=500
  boolq:
    held_out: true
    teachers: [base]
    run: dataset=boolq dataset.limit=1000 dataset.test_limit=500 prompts.count=1
    authors: encoder.trained_layers=1
  banking77:
    held_out: true
    teachers: [small]
    run: dataset=banking77 dataset.limit=2000 dataset.test_limit=500 prompts.count=1

ablations:
  no vote for the encoder: selection.encoder_vote=0
  no vote for the prompt model: selection.prompt_vote=0
  no start from class names or NLI head: encoder.name_start=0 encoder.keep_nli_head=false encoder.trained_layers=0
  confidence selects: selector@selection.label_model=confidence selector@selection.encoder=confidence
  one cut for all classes: selection.label_model.by_class=false selection.encoder.by_class=false
  unweighted losses: label_model.train.balance=0 encoder.train.balance=0
  no anchor for the label model: label_model.anchor=0
  the paper's coverages: schedule=linear
