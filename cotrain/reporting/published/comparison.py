"""A table of obtained and published scores, with a footnote for each missing score."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from string import ascii_lowercase
from typing import Any, NamedTuple

from cotrain.evaluation import STATUS_DESCRIPTIONS
from cotrain.reporting.formats import serialize_csv
from cotrain.reporting.group_labels import sanitize_text
from cotrain.reporting.groups import MeanStd, compute_mean_std
from cotrain.reporting.published.request import JobKey, TableRequest
from cotrain.reporting.published.specification import RowSpec
from cotrain.reporting.table import Column, format_percent


@dataclass
class JobResults:
    """The summaries and error messages of one job's runs, across seeds."""

    summaries: list[dict[str, Any]] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


class Cell(NamedTuple):
    obtained: MeanStd | None
    seed_count: int | None  # None if the score is independent of the seed
    remarks: list[str]


@dataclass(frozen=True)
class Comparison:
    request: TableRequest
    results: Mapping[JobKey, JobResults]
    conditions: Sequence[str]  # the profile, its substitutions and the user's overrides

    @property
    def caption(self) -> str:
        seeds = ", ".join(map(str, self.request.seeds))
        description = (
            f"seed {seeds}"
            if len(self.request.seeds) == 1
            else f"mean ± standard deviation over seeds {seeds}"
        )
        return f"{self.request.table.title}. Test accuracy in percent: {description}."

    @property
    def columns(self) -> list[Column]:
        table = self.request.table
        columns = [Column("model", [row.title for row in table.rows], is_label=True)]
        for dataset in self.request.datasets:
            title = table.datasets[dataset]
            columns += [
                Column(title, [self._format_cell(self._compute_cell(row, dataset)) for row in table.rows]),
                Column(
                    f"{title} published",
                    [format_percent(_get_published_score(row, dataset)) or "none" for row in table.rows],
                ),
            ]
        if self._source_markers:
            columns.append(
                Column("source", [self._source_markers.get(row.source or "", "") for row in table.rows])
            )
        return columns

    @property
    def notes(self) -> list[str]:
        sizes = [
            f"{self.request.table.datasets[dataset]} {size:,}"
            for dataset in self.request.datasets
            if (size := self._get_test_size(dataset))
        ]
        notes = [
            *self.request.table.notes,
            "none: no score is published. n: the number of finished seeds, if fewer than requested. "
            "Untrained models do not depend on the seed.",
            *([f"Test rows: {', '.join(sizes)}."] if sizes else []),
            *(f"{marker} {text}" for text, marker in (self._footnote_markers | self._source_markers).items()),
            *self.conditions,
        ]
        return [sanitize_text(note) for note in notes]

    def format_csv(self) -> str:
        """Return one row per cell, with scores as unrounded fractions."""
        header = (
            "model dataset mean std seeds test_size published_mean published_std source remarks conditions"
        )
        csv_rows: list[list] = [header.split()]
        for row in self.request.table.rows:
            for dataset in self.request.datasets:
                cell, published = self._compute_cell(row, dataset), _get_published_score(row, dataset)
                obtained = *(cell.obtained or (None, None)), cell.seed_count, self._get_test_size(dataset)
                published_fields = (*published, row.source) if published else (None, None, None)
                texts = (sanitize_text(" ".join(sentences)) for sentences in (cell.remarks, self.conditions))
                csv_rows.append([row.title, dataset, *obtained, *published_fields, *texts])
        return serialize_csv([["" if value is None else value for value in csv_row] for csv_row in csv_rows])

    def _compute_cell(self, row: RowSpec, dataset: str) -> Cell:
        if row.job is None:
            return Cell(None, None, [row.missing_reason])
        results = defaultdict(JobResults, self.results)
        job_results = results[JobKey(dataset, row.job)]
        summaries = job_results.summaries
        if row.needs_no_rounds and not summaries:
            summaries = results[JobKey(dataset, row.job, without_rounds=True)].summaries
        scores = [
            summary["test"][row.score]["accuracy"]
            for summary in summaries
            if row.score in summary.get("test", {})
        ]
        if row.is_untrained and len(set(scores)) == 1:
            return Cell(MeanStd(scores[0], None), None, [])
        if summaries and not scores:
            return Cell(
                None,
                None,
                [row.missing_reason if self._get_test_size(dataset) else "No test row has a gold label."],
            )
        remarks = list(dict.fromkeys(job_results.errors))
        if row.score == "encoder":  # a run's status describes its delivered model
            remarks += [
                f"In at least one seed it {description}. Those runs are included in the mean."
                for status, description in STATUS_DESCRIPTIONS.items()
                if any(summary["status"] == status for summary in summaries)
            ]
        return Cell(
            compute_mean_std(scores), len(scores), remarks if scores or remarks else ["No run has finished."]
        )

    def _format_cell(self, cell: Cell) -> str:
        has_missing_seeds = cell.seed_count and cell.seed_count < len(self.request.seeds)
        fragments = format_percent(cell.obtained) or "–", f"n={cell.seed_count}" if has_missing_seeds else ""
        return " ".join(
            filter(None, [*fragments, *(self._footnote_markers[remark] for remark in cell.remarks)])
        )

    def _get_test_size(self, dataset: str) -> int | None:
        summaries = (
            summary
            for job_key, job_results in self.results.items()
            if job_key.dataset == dataset
            for summary in job_results.summaries
        )
        return next(summaries, {}).get("test_size")

    @cached_property
    def _footnote_markers(self) -> dict[str, str]:
        """Each footnote's text mapped to its marker: (a) to (z), then (aa)."""
        cells = (
            self._compute_cell(row, name) for row in self.request.table.rows for name in self.request.datasets
        )
        remarks = dict.fromkeys(remark for cell in cells for remark in cell.remarks)
        return {
            text: f"({ascii_lowercase[index % 26] * (index // 26 + 1)})" for index, text in enumerate(remarks)
        }

    @cached_property
    def _source_markers(self) -> dict[str, str]:
        rows = (row for row in self.request.table.rows if row.published.keys() & set(self.request.datasets))
        sources = dict.fromkeys(row.source for row in rows if row.source)
        return {text: f"({number})" for number, text in enumerate(sources, start=1)}


def _get_published_score(row: RowSpec, dataset: str) -> MeanStd | None:
    """Return the published score as fractions, like the obtained ones."""
    if dataset not in row.published:
        return None
    mean, std = row.published[dataset]
    return MeanStd(round(mean / 100, 6), None if std is None else round(std / 100, 6))
