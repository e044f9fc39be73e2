"""Time cotrain on a CUDA GPU, with random-weight models of the real models' shapes.

    COTRAIN_DATA=DIRECTORY python scripts/benchmark_gpu.py [ROW...] [--models DIRECTORY] [--json FILE]

Only tokenizers and configs are downloaded. Peers run in this process, with the same weights and dtype, and
with the fastest of their settings. Imports and model loading are not timed, except in the two table rows.
"""

import argparse
import json
import pkgutil
import tempfile
from pathlib import Path

import torch

ROWS = {
    "soft_prompt": "soft_prompt:measure_training_step",
    "score_causal": "scoring:measure_causal_scoring",
    "predict": "predict:measure_prediction",
    "table1": "tables:measure_table1_row",
    "table2": "tables:measure_table2_row",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; by default all")
    parser.add_argument("--models", type=Path, metavar="DIRECTORY", help="keep the random models here")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row {min(unknown)}")
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    results = {"device": torch.cuda.get_device_name(), "torch": torch.__version__}
    for name in options.rows or ROWS:
        with tempfile.TemporaryDirectory() as directory:
            measure = pkgutil.resolve_name(f"benchmarks.gpu.{ROWS[name]}")
            results[name] = measure(Path(directory), options.models or Path(directory))
        print(name, json.dumps(results[name]), flush=True)
        if options.json:
            options.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
