"""One function for each command: from its arguments to its exit code."""

import json
import shutil
import signal
import time
from argparse import Namespace
from pathlib import Path

from health.faults import Refusal
from orchestrator import folder
from orchestrator.exits import FINISHED
from orchestrator.journal import Follower
from orchestrator.progress import describe_view, say
from orchestrator.status import read_view


def launch(args: Namespace) -> int:
    from orchestrator import doctor, training
    from orchestrator.planning import Command

    command = Command(args.config, args.overrides, args.address)
    if args.dry_run:
        return doctor.dry_run(command, args.run_dir)
    if args.run_dir is None:
        raise Refusal("launch needs --run-dir DIR, the folder that will hold the run.")
    _stop_on_signals()
    return training.launch(command, args.run_dir)


def resume(args: Namespace) -> int:
    from orchestrator import training
    from orchestrator.planning import Command

    _stop_on_signals()
    return training.launch(Command(None, args.overrides, args.address, args.rewind_to), args.run_dir)


def status(args: Namespace) -> int:
    layout = folder.open_folder(args.run_dir)
    if args.watch:
        from orchestrator.showing.watching import watch

        watch(layout, as_json=args.json)
    elif args.json:
        print(json.dumps(read_view(layout).to_json()))
    else:
        say(describe_view(read_view(layout)))
    return FINISHED


def report(args: Namespace) -> int:
    from orchestrator.showing.report import write_report

    layout = folder.open_folder(args.run_dir)
    say(str(write_report(layout, args.output or layout.root / "report.html")))
    return FINISHED


def monitoring(args: Namespace) -> int:
    files = sorted((Path(__file__).parent / "showing" / "monitoring").iterdir())
    for file in (file for file in files if (args.out / file.name).exists()):
        raise Refusal(f"{args.out / file.name} exists already.")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        for file in files:
            say(str(shutil.copyfile(file, args.out / file.name)))
    except OSError as error:
        raise Refusal(f"Cannot write into {args.out}: {error.strerror}.") from error
    return FINISHED


def stop(args: Namespace) -> int:
    """Through a file, so that it works from any host that sees the folder."""
    layout = folder.open_folder(args.run_dir)
    if not folder.is_locked(layout) or not (holder := folder.read_holder(layout)):
        say(f"{args.run_dir} is not running.")
        return FINISHED
    try:
        layout.stop_request.unlink(missing_ok=True)
        layout.stop_request.symlink_to(holder.launch)  # Needs no room on the disk, and appears in one step.
    except OSError as error:
        raise Refusal(f"Cannot ask {args.run_dir} to stop: {error.strerror}.") from error
    patience = Follower(layout.journal).state.settings.get("health.grace_period", 25) + 30
    deadline = time.monotonic() + patience
    while folder.is_locked(layout) and folder.read_holder(layout) == holder:
        if time.monotonic() > deadline:
            who = f"process {holder.process.pid} on {holder.process.node}"
            raise Refusal(f"The launcher, {who}, has not stopped in {patience:g} s. Killing it loses nothing recorded.")
        time.sleep(0.1)
    say(f"{args.run_dir} has {read_view(layout).state}.")
    return FINISHED


def export(args: Namespace) -> int:
    from orchestrator.export import export

    _stop_on_signals()
    return export(folder.open_folder(args.run_dir), args.out)


def doctor(args: Namespace) -> int:
    from orchestrator.doctor import doctor
    from orchestrator.planning import Command

    _stop_on_signals()
    return doctor(Command(args.config, args.overrides, args.address), args.run_dir)


def drill(args: Namespace) -> int:
    from orchestrator.drill import drill
    from orchestrator.planning import Command

    _stop_on_signals()
    command = Command(args.config, args.overrides, args.address)
    return drill(command, args.fault, args.random, args.seed, args.run_dir, as_json=args.json)


def wrap(args: Namespace) -> int:
    from orchestrator.wrapping.wrapper import wrap

    _stop_on_signals()
    return wrap(args.job, args.run_dir, args.overrides, args.kind, args.progress, args.keep)


def diagnose(args: Namespace) -> int:
    from orchestrator.diagnose import diagnose

    return diagnose(args.log, as_json=args.json)


def import_args(args: Namespace) -> int:
    from orchestrator.importing.command import import_args

    return import_args(args.flags, args.output)


def demo(args: Namespace) -> int:
    from orchestrator.demo import demo

    _stop_on_signals()
    return demo(args.run_dir)


def _stop_on_signals() -> None:
    """Until something better is set up, these unwind the command as Ctrl-C does."""
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.default_int_handler)
