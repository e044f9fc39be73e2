import pytest

from cotrain.lm.contract import Question
from cotrain.lm.prompts import Prompt
from tests.llama_server import MODEL, needs_llama_server, start_llama_server


@needs_llama_server
def test_constrained_llama_server_matches_transformers_probabilities(
    create_endpoint, tmp_path_factory, captured_log
):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prompt = Prompt("{{ input }}\nIs this a complaint? Answer Yes or No.", ("Yes", "No"))
    texts = ["I was charged twice and nobody replies.", "Thanks, the café was lovely!", "My app crashes."]
    questions = [Question(prompt, {"text": text}) for text in texts]
    with start_llama_server(tmp_path_factory.getbasetemp()) as base_url:
        endpoint = create_endpoint(base_url)
        replies = endpoint.ask(questions)
        # Unconstrained, the model answers this prompt with a sentence that names no class.
        answers = "billing error", "billing question", "bug"
        verbose_prompt = Prompt(
            "{{ input }}\nIs this a complaint? Answer " + " or ".join(answers) + ".", answers
        )
        question = Question(verbose_prompt, {"text": texts[0]})
        (unconstrained,) = create_endpoint(base_url, constrained_output=False).ask([question])
        (constrained,) = create_endpoint(base_url, revision="constrained").ask([question])
    assert "constrains its output to the answers (grammar)" in captured_log.text
    assert not any(unconstrained.answers) and constrained.answers[0] > max(constrained.answers[1:])

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    for question, reply in zip(questions, replies, strict=True):
        chat = [{"role": "user", "content": endpoint.render(question)}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        with torch.no_grad():
            top = model(**inputs).logits[0, -1].softmax(-1).topk(20)
        words = [tokenizer.decode(token).strip().lower() for token in top.indices]
        expected = [top.values[[word == answer for word in words]].sum().item() for answer in ("yes", "no")]
        assert reply.answers == pytest.approx(expected, rel=0.02)
