"""Write sample runs and exports with version 0.1 (commit 8402fd1), for later versions to open.

With a checkout of that commit first on PYTHONPATH:

    python tests/stored/make_release_0_1.py tests/stored/release_0_1

The models are tiny, and briefly trained on the generated rows so that the runs have signal. They have
hub names, pinned to relative paths in `cache/models`, so the samples work in any directory and offline.
"""

import csv
import hashlib
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import tokenizers
import torch
import transformers
import yaml
from cotrain.cache import digest, write_json
from cotrain.prompts import Prompt

import cotrain

TOPIC_WORDS = {
    "billing": ["invoice", "refund", "charge", "card", "price", "payment"],
    "delivery": ["parcel", "courier", "package", "tracking", "shipment", "address"],
    "account": ["password", "login", "profile", "email", "username", "session"],
}
RELATION_WORDS = {
    "entailment": ["certainly", "surely", "clearly", "indeed", "truly", "always"],
    "neutral": ["perhaps", "maybe", "possibly", "sometimes", "unclear", "unknown"],
    "contradiction": ["never", "not", "false", "wrong", "untrue", "hardly"],
}
FILLER_WORDS = ["my", "the", "is", "was", "please", "help", "with", "again", "today", "about"]
SPECIAL_TOKENS = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
PAIR_TEMPLATE = "{{ premise }} ? {{ hypothesis }} Answer:"
TICKET_TEMPLATE = "{{ input }} Answer:"

COMMON = ["dataset=file", "dataset.label=gold", "device=cpu", "dtype=float32", "cache_dir=cache"]
COMMON += ["data_dir=null", "schedule.rounds=2", "encoder.train.min_steps=60"]
TICKETS = ["dataset.path=tickets.csv", "dataset.test_path=tickets_test.csv", "dataset.text=text"]
TICKETS += [f"dataset.labels=[{','.join(TOPIC_WORDS)}]"]
PAIRS = ["dataset.path=pairs.csv", "dataset.test_path=pairs_test.csv", "dataset.text=[premise,hypothesis]"]
PAIRS += [f"dataset.labels=[{','.join(RELATION_WORDS)}]", f"prompts.templates={PAIR_TEMPLATE}"]
PARTIAL = ["lm.model=stored/t5", "label_model.train.min_steps=30"]
FULL = ["mode=full", f"prompts.templates={TICKET_TEMPLATE}", "encoder.model=stored/embedder"]
FULL += ["adapter.train.min_steps=12", "adapter.train.max_steps=12", "adapter.train.keep_best=false"]
TRAINED_LAYER = ["encoder.trained_layers=1", "encoder.train.optimizer.lr=0.002"]
JOBS = {
    "trained_layers": [*TICKETS, *PARTIAL, *TRAINED_LAYER, "encoder.model=stored/bert", "seed=1"],
    "nli_head": [*PAIRS, *PARTIAL, "encoder.model=stored/nli", "seed=2"],
    "soft_prompt": [*TICKETS, *FULL, "lm.model=stored/t5", "adapter.train.optimizer.lr=0.1", "seed=3"],
    "lora": [*TICKETS, *FULL, "lm.model=stored/llama", "adapter=lora", "seed=4"],
    "interrupted": [*TICKETS, *PARTIAL, *TRAINED_LAYER, "encoder.model=stored/embedder", "seed=5"],
}
EXPORTED_JOBS = "trained_layers", "nli_head", "lora"

RUN_COMMAND = "from cotrain.cli.main import main; main()"
# Exits as SIGKILL would, just after the encoder of round 2 has saved its training state at step 30.
INTERRUPT = """
import os
from cotrain.views import training

training.SECONDS_BETWEEN_SAVES = 0
save_state = training._State.save_now_and_then

def save_and_exit(state):
    save_state(state)
    if state.step >= 30 and "rounds/2/encoder" in state.path.as_posix():
        os._exit(9)

training._State.save_now_and_then = save_and_exit
"""


def generate_text(class_words, label, generator):
    """Return two words of the class `label`, one of any class, and filler words, in random order."""
    any_word = generator.choice([word for words in class_words.values() for word in words])
    words = [*generator.sample(class_words[label], 2), any_word]
    words += generator.sample(FILLER_WORDS, generator.randint(1, 5))
    return " ".join(generator.sample(words, len(words)))


def generate_rows(is_pair, row_count, generator):
    class_words = RELATION_WORDS if is_pair else TOPIC_WORDS
    for label in generator.choices(list(class_words), k=row_count):
        text = generate_text(class_words, label, generator)
        premise = generate_text(TOPIC_WORDS, generator.choice(list(TOPIC_WORDS)), generator)
        yield ({"premise": premise, "hypothesis": text} if is_pair else {"text": text}), label


def write_rows(path, rows):
    rows = [{**fields, "gold": label} for fields, label in rows]
    with Path(path).open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def build_tokenizer(texts, template, pair_template=None):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="[UNK]"))
    backend.normalizer = tokenizers.normalizers.Lowercase()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    trainer = tokenizers.trainers.WordLevelTrainer(special_tokens=list(SPECIAL_TOKENS.values()))
    backend.train_from_iterator(texts, trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        template, pair_template, [("[CLS]", 2), ("[SEP]", 3)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **SPECIAL_TOKENS)


def train_model(model, examples, compute_loss, step_count, learning_rate=0.01):
    optimizer, generator = torch.optim.AdamW(model.parameters(), lr=learning_rate), random.Random(0)
    for _ in range(step_count):
        compute_loss(*zip(*generator.sample(examples, 32), strict=True)).backward()
        optimizer.step()
        optimizer.zero_grad()


def save_model(name, model, tokenizer):
    """Save a model, and pin the hub name `stored/NAME` to it."""
    directory = Path("models", name, hashlib.sha1(name.encode()).hexdigest())
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    pin = {"name": f"stored/{name}", "folder": directory.as_posix()}
    write_json(Path("cache/models", f"{digest(pin['name'], None)}.json"), pin)
    return directory


def write_language_models(examples, texts):
    tokenizer = build_tokenizer(texts, "$A")
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "dropout_rate": 0}
    config = transformers.T5Config(vocab_size=len(tokenizer), decoder_start_token_id=0, **sizes)
    t5 = transformers.T5ForConditionalGeneration(config)

    def compute_t5_loss(prompts, answers):
        inputs = tokenizer(list(prompts), padding=True, return_tensors="pt")
        return t5(**inputs, labels=tokenizer(list(answers), return_tensors="pt").input_ids).loss

    train_model(t5, examples, compute_t5_loss, 500)
    save_model("t5", t5, tokenizer)

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))

    def compute_llama_loss(prompts, answers):
        inputs = tokenizer(list(prompts), padding=True, padding_side="left", return_tensors="pt")
        targets = tokenizer(list(answers), return_tensors="pt").input_ids[:, 0]
        return torch.nn.functional.cross_entropy(llama(**inputs).logits[:, -1], targets)

    train_model(llama, [example for example in examples if len(example[0]) < 120], compute_llama_loss, 150)
    save_model("llama", llama, tokenizer)


def write_encoders(tickets, pairs, texts):
    tokenizer = build_tokenizer(texts, "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(tokenizer), "max_position_embeddings": 34, "pad_token_id": 0}
    sizes |= {"initializer_range": 0.1}

    def train_classifier(model_type, rows, labels, step_count, **settings):
        config = transformers.AutoConfig.for_model(
            model_type, id2label=dict(enumerate(labels)), **sizes, **settings
        )
        model = transformers.AutoModelForSequenceClassification.from_config(config)

        def compute_loss(fields, names):
            columns = [list(column) for column in zip(*(row.values() for row in fields), strict=True)]
            inputs = tokenizer(*columns, padding=True, return_tensors="pt")
            return model(**inputs, labels=torch.tensor([labels.index(name) for name in names])).loss

        train_model(model, rows, compute_loss, step_count, learning_rate=0.003)
        return model

    nli_labels = ["contradiction", "entailment", "neutral"]
    save_model("nli", train_classifier("roberta", pairs, nli_labels, 150, type_vocab_size=1), tokenizer)
    bert = train_classifier("bert", tickets, list(TOPIC_WORDS), 350).bert
    bert.config.id2label, bert.config.label2id = {0: "LABEL_0", 1: "LABEL_1"}, None
    save_model("bert", bert, tokenizer)
    directory = save_model("embedder", bert, tokenizer)
    modules = [("Transformer", ""), ("Pooling", "1_Pooling")]
    write_json(
        directory / "modules.json",
        [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(modules)
        ],
    )
    write_json(directory / "sentence_bert_config.json", {"max_seq_length": 32, "do_lower_case": False})
    pooling = {"word_embedding_dimension": 16, "pooling_mode_mean_tokens": True}
    write_json(directory / "1_Pooling/config.json", pooling)


def write_inputs():
    generator = random.Random(0)
    torch.manual_seed(0)
    for name, is_pair in (("tickets", False), ("pairs", True)):
        write_rows(f"{name}.csv", generate_rows(is_pair, 120, generator))
        write_rows(f"{name}_test.csv", generate_rows(is_pair, 24, generator))
    tickets, pairs = (list(generate_rows(is_pair, 400, generator)) for is_pair in (False, True))
    built_in = Path(cotrain.__file__).parents[1] / "configs/prompts/auto.yaml"
    ticket_templates = [TICKET_TEMPLATE, *yaml.safe_load(built_in.read_text())["templates"]]
    examples = []
    for rows, labels, templates in (
        (tickets, tuple(TOPIC_WORDS), ticket_templates),
        (pairs, tuple(RELATION_WORDS), [PAIR_TEMPLATE]),
    ):
        for prompt in (Prompt(template, labels) for template in templates):
            # Label noise keeps the probabilities away from 0 and 1, where a change would not show.
            noisy = [label if generator.random() < 0.8 else generator.choice(labels) for _, label in rows]
            examples += zip((prompt.render(fields) for fields, _ in rows), noisy, strict=True)
    texts = [f"{prompt} {answer}" for prompt, answer in examples] + ["N/A [MASK]"]
    write_language_models(examples, texts)
    write_encoders(tickets, pairs, texts)


def run_job(overrides, preamble=""):
    """Run a job in its default run directory. Return that directory and the exit status."""
    existing = set(Path().glob("outputs/*"))
    status = subprocess.run([sys.executable, "-c", preamble + RUN_COMMAND, "run", *overrides]).returncode
    [run_directory] = set(Path().glob("outputs/*")) - existing
    return run_directory, status


def record_job(name, overrides):
    run_directory, status = run_job(overrides)
    assert status == 0
    assert json.loads((run_directory / "summary.json").read_text())["status"] == "ok"
    test_path = "pairs_test.csv" if "dataset.path=pairs.csv" in overrides else "tickets_test.csv"
    with Path(test_path).open(newline="") as file:
        texts = [row[:-1] if len(row) > 2 else row[0] for row in list(csv.reader(file))[1:]]
    classifier = cotrain.load(run_directory, device="cpu", cache_dir="cache")
    record = {"overrides": overrides, "run_directory": run_directory.as_posix(), "test_path": test_path}
    record |= {"classes": classifier.classes}
    predictions = run_directory / "predictions/test.csv"
    with predictions.open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    record["probabilities"] = [[float(row[f"p_{label}"]) for label in classifier.classes] for row in rows]
    assert abs(classifier.predict_proba(texts) - record["probabilities"]).max() < 0.05
    if name in EXPORTED_JOBS:
        classifier.export(f"exports/{name}")
    if name == "interrupted":
        shutil.rmtree(run_directory)
        assert run_job(overrides, INTERRUPT) == (run_directory, 9)
    return record


def main(output_directory):
    with TemporaryDirectory() as temporary_directory:
        os.chdir(temporary_directory)
        write_inputs()
        records = {name: record_job(name, [*COMMON, *overrides]) for name, overrides in JOBS.items()}
        Path("expected.json").write_text(json.dumps(records) + "\n")
        ignored = shutil.ignore_patterns("*.lock", "activations", "scores")
        shutil.copytree(".", output_directory, ignore=ignored)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
