# Any OpenAI-compatible server. See docs/endpoints.md.
_target_: cotrain.Endpoint
_defaults_: cotrain.lm.endpoint.settings.EndpointSettings
