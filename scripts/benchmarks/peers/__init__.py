"""The peers' implementations. They run in the peers' environment, and import nothing of cotrain."""
