"""Questions whose text is a row number, and mock replies from which that number can be recovered."""

from pytest import approx

from cotrain.lm.contract import Question, Reply
from cotrain.lm.prompts import Prompt
from tests.mock_endpoint import create_token_reply

PROMPT = Prompt("{{ input }}?", ("Yes", "No"))
MISSING_REPLY = Reply([0, 0], {}, missing=True)


def create_questions(row_count):
    return [Question(PROMPT, {"text": str(number)}) for number in range(row_count)]


def get_row_number(call):
    return int(call.text.removesuffix("?"))


def create_valid_reply(call):
    return create_token_reply({"Yes": 0.5, "No": (1 + get_row_number(call)) / 1000})


def list_expected_replies(row_count):
    return [Reply(approx([0.5, (1 + number) / 1000]), {}) for number in range(row_count)]
