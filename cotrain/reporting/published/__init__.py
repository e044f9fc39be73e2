"""The paper's tables: their specifications, their jobs, and the comparison with published scores."""
