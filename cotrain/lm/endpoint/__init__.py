"""A language model behind an OpenAI-compatible server."""

from cotrain.lm.endpoint.model import Endpoint

__all__ = ["Endpoint"]
