"""How often the maths reward agrees with the marks in GSM8K's example_model_solutions.jsonl, or a part of it.

python -m benchmarks.maths FILE
"""

import json
import sys
from pathlib import Path

from workers.rewards.maths import lenient

if __name__ == "__main__":
    rows = map(json.loads, Path(sys.argv[1]).read_text("utf-8").splitlines())
    marked = [(each, row["ground_truth"]) for row in rows for each in row.values() if isinstance(each, dict)]
    agreed = sum(lenient(each["solution"], label) == each["is_correct"] for each, label in marked)
    print(f"{agreed} of {len(marked)} agree")
