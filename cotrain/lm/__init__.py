"""Sources of answer probabilities: local models, endpoints and recorded outputs."""
