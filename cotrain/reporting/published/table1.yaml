title: Table 1, partial access to GPT-3
datasets: {rte: RTE, cb: CB, trec: TREC}
seeds: [0, 1, 32, 42, 1024]

jobs:
  authors: {mode: partial, recipe: authors}
  paper: {mode: partial, recipe: paper}
  robust: {mode: partial, recipe: robust, baseline: ceiling}

gpu_gib: 8  # the minimum GPU memory for the `paper` profile
profiles:  # `only` limits an entry to some jobs; later entries take precedence
  paper:
    - set: {lm: gpt3_recorded, encoder: deberta_large_mnli}
    - {set: {encoder: deberta_large}, only: {dataset: [trec]}}
  cpu:
    - set: {lm: gpt3_recorded, encoder: roberta_large_mnli}

# A row reads the `score` of that name in its job's summary.json. A published score is [mean, std], in percent.
rows:
  - title: 4-shot prompt
    missing_reason: &one_shot >-
      The recorded GPT-3 outputs come from one-shot prompts. With another lm, `cotrain run baseline=k_shot` gives this row.
    source: &zhao Zhao et al. 2021, "Calibrate Before Use", Table 1.
    published: {rte: [58.7, 11.9], cb: [45.2, 19.4], trec: [60.2, 7.6]}
  - title: 4-shot, Calibrate Before Use
    missing_reason: *one_shot
    source: *zhao
    published: {rte: [60.4, 8.1], cb: [60.7, 6.7], trec: [69.7, 1.4]}
  - title: label model, no co-training
    job: authors
    score: prompt_initial
    source: &authors >-
      The authors' five-seed re-runs with GPT-3 and DeBERTa-large, in the README of
      github.com/clinicalml/cotrain-prompting, which says that they differ from the paper's Table 1.
    published: {rte: [62.8, null], cb: [76.8, null], trec: [77.2, null]}
  - title: "authors: label model"
    job: authors
    score: prompt_model
    source: *authors
    published: {rte: [67.2, 1.3], cb: [82.1, 2.3], trec: [79.2, 1.8]}
  - title: "authors: encoder"
    job: authors
    score: encoder
    source: *authors
    published: {rte: [80.1, 4.2], cb: [84.6, 1.4], trec: [81.6, 1.6]}
  - {title: "paper: label model", job: paper, score: prompt_model}
  - {title: "paper: encoder", job: paper, score: encoder}
  - {title: "encoder, distilled once", job: robust, score: distilled}
  - title: encoder's NLI head, untrained
    job: robust
    score: encoder_zero_shot
    missing_reason: No pretrained NLI head that fits these classes was scored.
  - {title: "robust: label model", job: robust, score: prompt_model}
  - {title: "robust: encoder", job: robust, score: encoder}
  - {title: "GOLD labels: label model", job: robust, score: ceiling_prompt_model}
  - {title: "GOLD labels: encoder", job: robust, score: ceiling_encoder}

notes:
  - >-
    authors, paper and robust are co-training with that recipe. Distillation, the NLI head and the ceilings use recipe=robust.
  - "GOLD labels: a ceiling, trained on the pool's gold labels."
