"""peft's prompt tuning under Seq2SeqTrainer, with a loss on the choice and on the correct answer's tokens."""

import tempfile
from typing import Any

import torch
from peft import PromptTuningConfig, get_peft_model
from torch.nn.functional import cross_entropy, pad
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    PrinterCallback,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

from benchmarks.timing import OutputReader

_IGNORE_INDEX = -100


class ChoiceTrainer(Seq2SeqTrainer):
    def __init__(self, answers: torch.Tensor, token_loss: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.answers, self.token_loss = answers.to(self.args.device), token_loss
        self.model_accepts_loss_kwargs = False  # the trainer then averages over the micro-batches

    def compute_loss(self, model: Any, inputs: dict[str, torch.Tensor], **_: Any) -> torch.Tensor:
        """Run the encoder once for all answers. peft's own forward pass would run it for each."""
        base, row_count, class_count = model.get_base_model(), len(inputs["labels"]), len(self.answers)
        embeddings = base.get_input_embeddings()(inputs["input_ids"])
        prompt = model.get_prompt(row_count).to(embeddings.dtype)
        mask = pad(inputs["attention_mask"], (prompt.shape[1], 0), value=1)
        memory = base.encoder(inputs_embeds=torch.cat([prompt, embeddings], dim=1), attention_mask=mask)[0]
        answers = self.answers.repeat(row_count, 1)
        logits = base(
            encoder_outputs=(memory.repeat_interleave(class_count, dim=0),),
            attention_mask=mask.repeat_interleave(class_count, dim=0),
            decoder_input_ids=base.prepare_decoder_input_ids_from_labels(answers),
            use_cache=False,
        ).logits
        token_losses = cross_entropy(logits.float().flatten(0, 1), answers.flatten(), reduction="none")
        scores = -token_losses.view(row_count, class_count, -1).sum(dim=-1)
        target_scores = scores.gather(1, inputs["labels"][:, None])
        return cross_entropy(scores, inputs["labels"]) - self.token_loss * target_scores.mean()


def train_prompt(
    batches: list[list[tuple[str, int]]],
    answers: list[str],
    prompt_length: int,
    token_loss: float,
    learning_rate: float,
    clip: float,
    model: str,
    device: str,
    dtype: str,
    attention: str,
    batch_size: int,
) -> OutputReader:
    """Run a step per batch, in micro-batches of `batch_size`. The output is the first loss and the update."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    base = AutoModelForSeq2SeqLM.from_pretrained(
        model, dtype=dtype, attn_implementation=attention, dropout_rate=0.0
    )
    config = PromptTuningConfig(
        task_type="SEQ_2_SEQ_LM", num_virtual_tokens=prompt_length, num_transformer_submodules=1
    )
    tuned = get_peft_model(base, config)
    initial_prompt = base.get_input_embeddings().weight[tokenizer.pad_token_id].float()
    prompt = tuned.prompt_encoder["default"].embedding.weight
    prompt.data.copy_(initial_prompt)

    # Sorted within each batch, so that its micro-batches need little padding.
    rows = [row for batch in batches for row in sorted(batch, key=lambda row: len(row[0]))]
    answer_tokens = tokenizer(answers, add_special_tokens=False, padding=True, return_tensors="pt")
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = Seq2SeqTrainingArguments(
            output_directory,
            num_train_epochs=1,
            learning_rate=learning_rate,
            max_grad_norm=clip,
            per_device_train_batch_size=batch_size,
            gradient_accumulation_steps=len(batches[0]) // batch_size,
            train_sampling_strategy="sequential",
            use_cpu=device == "cpu",
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
            logging_first_step=True,
        )
        trainer = ChoiceTrainer(
            answer_tokens.input_ids.masked_fill(answer_tokens.attention_mask == 0, _IGNORE_INDEX),
            token_loss,
            model=tuned,
            args=arguments,
            train_dataset=[{**tokenizer(text), "labels": label} for text, label in rows],
            processing_class=tokenizer,
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return lambda: (trainer.state.log_history[0]["loss"], (prompt - initial_prompt).tolist())
