"""What becomes of a log on its way to a person who asks for help."""

import json


def _each_line(form):
    return lambda log: "".join(f"{form(line)}\n" for line in log.splitlines())


PASTINGS = {
    "as it is": str,
    "from Windows": lambda log: "\ufeff" + log.replace("\n", "\r\n"),
    "in colour": _each_line(lambda line: f"\x1b[31m{line}\x1b[0m"),
    "without its escapes": lambda log: log.replace("\x1b", ""),
    "with times": _each_line(lambda line: f"2026-03-01T10:00:00.123456Z {line}"),
    "with pod names": _each_line(lambda line: f"[pod/rl-head-x7k2p/ray-head] {line}"),
    "with times and pods between": _each_line(lambda line: f"2026-03-01 10:00:00\nrl-head-x7k2p\n{line}"),
    "from srun": _each_line(lambda line: f"3: {line}"),
    "as JSON lines": _each_line(lambda line: json.dumps({"log": line + "\n", "stream": "stderr"})),
    "folded with escapes": lambda log: log.replace("\n", "\\n"),
    "folded with spaces": lambda log: log.replace("\n", " "),
    "forty times": lambda log: log * 40,
}
