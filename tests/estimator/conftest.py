import pytest

from cotrain import CoTrainClassifier, Endpoint
from tests.mock_endpoint import MockEndpoint, create_token_reply

CLASSES = ["delivery", "billing", "account"]  # not sorted
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="session")
def teacher_url(messages):
    """The URL of a server that gives each of `messages` its class."""

    def create_reply(call):
        label = next((label for text, label in messages if text in call.text), None)
        return create_token_reply({name: 0.8 if name == label else 0.1 for name in CLASSES})

    with MockEndpoint(create_reply) as server:
        yield server.base_url


@pytest.fixture
def create_classifier(teacher_url, workdir):
    def create_estimator(labels=CLASSES, **parameters):
        defaults = {
            "lm": Endpoint(model="mock", base_url=teacher_url),
            "encoder": MINILM,
            "templates": "{{ input }}\nTopic:",
            "schedule": [0.9],
            "settings": {"encoder.train.min_steps": 20, "label_model.train.min_steps": 10},
        }
        return CoTrainClassifier(labels, **defaults | parameters)

    return create_estimator


@pytest.fixture
def texts(messages):
    return [text for text, _ in messages]


@pytest.fixture
def labels(messages):
    return [label for _, label in messages]
