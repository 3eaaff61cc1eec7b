"""The command line. Each command imports what it needs when it runs, so that `--help` and `status` are quick."""

import argparse
import importlib
import sys
from pathlib import Path

from orchestrator.exits import REFUSED, STOPPED


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser("slime-run", description="RL post-training that survives its faults.")
    top.add_argument("--version", action="store_true", help="print the version")
    commands = top.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str, *, takes: str = "", overrides: bool = False) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        if takes == "DIR":
            sub.add_argument("run_dir", metavar="DIR", type=Path, help="the run folder")
        elif takes:
            optional = {"nargs": "?"} if takes == "[CONFIG]" else {}
            sub.add_argument("config", metavar="CONFIG", type=Path, help="a YAML file", **optional)  # type: ignore[arg-type]
        if overrides:
            sub.add_argument("overrides", metavar="KEY=VALUE", nargs="*", help="settings, with dotted keys")
            sub.add_argument("--address", metavar="RAY_ADDRESS", help="HOST:PORT or auto; local for an embedded Ray")
        return sub

    demo = command("demo", "a short real run that is attacked while you watch")
    demo.add_argument("--run-dir", metavar="DIR", type=Path, help="keep the run here")

    launch = command("launch", "start a run, or continue an unfinished one", takes="CONFIG", overrides=True)
    launch.add_argument("--run-dir", metavar="DIR", type=Path, help="the run folder")
    launch.add_argument("--dry-run", action="store_true", help="check the config, print the plan, start nothing")

    resume = command("resume", "continue a run", takes="DIR", overrides=True)
    resume.add_argument(
        "--from", dest="rewind_to", metavar="ROLLOUT_ID", type=int, help="go back, and train this one next"
    )

    status = command("status", "show a run, live or not", takes="DIR")
    status.add_argument("--json", action="store_true", help="for programs")
    status.add_argument("--watch", action="store_true", help="show it again on every change, until the run ends")

    report = command("report", "write a run's curves, timeline and incidents as one HTML file", takes="DIR")
    report.add_argument("--output", "-o", metavar="FILE", type=Path, help="otherwise DIR/report.html")

    monitoring = command("monitoring", "write the Grafana dashboard, the alert rules and a scrape config")
    monitoring.add_argument("out", metavar="OUT", type=Path, help="a folder")

    command("stop", "stop a run so that it can be resumed", takes="DIR")

    export = command("export", "write the last committed weights as a Hugging Face folder", takes="DIR")
    export.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder")

    drill = command("drill", "inject faults, and compare with an undisturbed run", takes="CONFIG", overrides=True)
    drill.add_argument(
        "--fault",
        action="append",
        default=[],
        metavar="HOW:ROLE[:INDEX][@ROLLOUT[:PHASE]]",
        help="HOW is kill, segv, abort, freeze or cut; may be repeated",
    )
    drill.add_argument("--random", type=int, default=0, metavar="N", help="add N random faults")
    drill.add_argument("--seed", type=int, default=0, help="of the random faults")
    drill.add_argument("--run-dir", metavar="DIR", type=Path, help="keep both runs here")
    drill.add_argument("--json", action="store_true", help="for programs")

    wrap = command("wrap", "supervise a slime, Trinity-RFT or other job, and restart and resume it")
    wrap.usage = "slime-run wrap --run-dir DIR [OPTIONS] [KEY=VALUE ...] -- COMMAND ..."
    wrap.add_argument("--run-dir", metavar="DIR", type=Path, required=True, help="the run folder")
    wrap.add_argument("--progress", metavar="REGEX", help="matches a line of progress; a group in it is the step")
    wrap.add_argument("--keep", metavar="N", type=int, help="delete all but slime's newest N whole checkpoints")
    wrap.add_argument("--kind", choices=["slime", "trinity", "generic"], help="if the command does not show it")
    wrap.add_argument("overrides", metavar="KEY=VALUE", nargs="*", help="settings of health and metrics")

    diagnose = command("diagnose", "find the first real cause in any job's log")
    diagnose.add_argument("log", metavar="LOG", nargs="?", default="-", help="a file; otherwise standard input")
    diagnose.add_argument("--json", action="store_true", help="for programs")

    importing = command("import-args", "write slime's flags as a config")
    importing.add_argument("--output", "-o", metavar="FILE", type=Path, help="a new file; otherwise standard output")
    importing.add_argument("flags", metavar="-- FLAGS", nargs=argparse.REMAINDER, help="as given to slime's train.py")

    doctor = command("doctor", "check every node, and a config if one is given", takes="[CONFIG]", overrides=True)
    doctor.add_argument("--run-dir", metavar="DIR", type=Path, help="where the run folder will be")
    return top


def main(argv: list[str]) -> int:
    top, job = parser(), None
    if argv[:1] == ["wrap"] and "--" in argv:  # argparse would quote a job's flags, secrets too, in its errors.
        argv, job = argv[: argv.index("--")], argv[argv.index("--") + 1 :]
    elif argv[:1] == ["wrap"] and not {"-h", "--help"} & set(argv):
        top.error("wrap needs -- before the job's command")
    # argparse cannot take positional arguments after options in a subcommand, so overrides there arrive as extras.
    args, extras = top.parse_known_args(argv)
    if extras and (not hasattr(args, "overrides") or any(extra.startswith("-") for extra in extras)):
        top.error(f"unrecognized arguments: {' '.join(extras)}")
    if args.version:
        print(importlib.import_module("importlib.metadata").version("slime-run"))
        return 0
    if args.command is None:
        top.print_help()
        return REFUSED
    if extras:
        args.overrides += extras
    args.job = job

    from health.faults import Refusal
    from orchestrator import commands
    from orchestrator.progress import say

    try:
        return int(getattr(commands, args.command.replace("-", "_"))(args))
    except Refusal as refusal:
        say(f"slime-run: {refusal}", sys.stderr)
        return REFUSED
    except KeyboardInterrupt:
        return STOPPED
