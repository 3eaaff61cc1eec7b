"""How long each kind of incident took to recover from, over all the run folders under one folder.

pytest tests/e2e -n 2 --basetemp FOLDER && python -m benchmarks.incidents FOLDER
"""

import collections
import contextlib
import sys
from pathlib import Path

from benchmarks.faults import spread
from health.faults import Refusal
from orchestrator.journal import Follower
from orchestrator.progress import table

if __name__ == "__main__":
    seconds = collections.defaultdict(list)
    for folder in {path.resolve() for path in Path(sys.argv[1]).rglob("journal")}:
        incidents = []
        with contextlib.suppress(Refusal):  # Some tests damage their journals.
            incidents = Follower(folder).state.incidents
        for incident in incidents:
            if incident.recovered_at and incident.action != "stop":
                key = incident.fault.kind, incident.fault.role, incident.action
                seconds[key].append(incident.recovered_at - incident.detected_at)
    print(table([(*key, len(values), spread(values)) for key, values in sorted(seconds.items())]))
