import logging
from contextlib import ExitStack

import pytest

from cotrain.lm.endpoint.model import Endpoint
from tests.mock_endpoint import MockEndpoint, get_endpoint_settings
from tests.numbered_questions import create_valid_reply


@pytest.fixture
def create_endpoint(tmp_path, caplog):
    """Returns a new job's endpoint. All of a test's endpoints share one cache."""
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "cotrain")

    def bind_endpoint(base_url, command_directory=None, **overrides):
        return Endpoint(**get_endpoint_settings(base_url, **overrides)).bind_context(
            tmp_path, command_directory
        )

    return bind_endpoint


@pytest.fixture
def start_server(create_endpoint):
    """Returns a running mock server, and an endpoint for it."""
    with ExitStack() as servers:

        def start_mock_server(handle_call=create_valid_reply, **overrides):
            server = servers.enter_context(MockEndpoint(handle_call))
            return server, create_endpoint(server.base_url, **overrides)

        yield start_mock_server
