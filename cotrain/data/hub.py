"""A dataset's location on the Hugging Face hub: the config's `dataset.hub` block."""

from typing import Self

from pydantic import BaseModel, ConfigDict, Field, model_validator


class Hub(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    id: str
    config: str | None = None
    revision: str | None = None
    train: str = "train"  # the split that is the pool
    test: str | None = None  # None: the split called `test`, if there is one
    holdout: float = Field(default=0, ge=0, lt=1)  # the fraction of `train` to test on, instead of a split
    holdout_seed: int = Field(default=0, ge=0)
    columns: dict[str, str] = {}  # a name in `dataset.text` to the hub's name, where they differ
    label: str | None = None  # None: the column called `label`, if there is one
    classes: dict[str, str] = {}  # the hub's code to a name in `dataset.labels`, where they differ

    @model_validator(mode="after")
    def _validate_test_source(self) -> Self:
        if self.holdout and self.test:
            raise ValueError("set either test or holdout, not both")
        return self
