"""Time xnorm beside its peers. Every ratio is the other's time over xnorm's."""

import argparse
import ctypes
import importlib
import json
import pkgutil
import sys
from dataclasses import fields
from pathlib import Path

from . import report, suites

SUITES = [module.name for module in pkgutil.iter_modules(suites.__path__)]


def parse(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", default=["norms"], help=f"of {', '.join(SUITES)} (default: norms)")
    add("--device", choices=("host", "cuda"), default="host")
    add("--only", nargs="+", metavar="WORD", help="run the cases whose name holds any of these")
    add("--peers", nargs="*", metavar="WORD", help="the same for peers; no word leaves all out")
    add("--seconds", type=float, default=4, help="for each case (default: 4)")
    add("--small", action="store_true", help="use tiny shapes, to see that a suite works")
    add("--onednn", type=Path, metavar="FOLDER", help="that holds oneDNN's include/ and lib/")
    add("--xnorm", type=Path, metavar="FOLDER", help="time the xnorm of another checkout")
    add("--json", type=Path, metavar="FILE", help="save what is printed")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.suites if name not in SUITES]:
        parser.error(f"no suite {unknown[0]}: there are {', '.join(SUITES)}")
    if options.xnorm and not (options.xnorm / "xnorm").is_dir():
        parser.error(f"no folder xnorm in {options.xnorm}")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"no folder {options.json.parent} to write {options.json.name} in")
    return options


def main(arguments=None):
    options = parse(arguments)
    if options.onednn and (runtime := options.onednn / "lib/libstdc++.so.6").exists():
        ctypes.CDLL(runtime)  # it may be newer than the system's, which NumPy would load
    if options.xnorm:
        # PYTHONPATH would come after the current folder, and so after this checkout's xnorm.
        sys.path.insert(0, str(options.xnorm.resolve()))
        importlib.import_module("xnorm")
        del sys.path[0]  # its other packages would hide ours
    from .bench import Bench
    from .devices import DEVICES

    chosen = {name: importlib.import_module(f"{suites.__name__}.{name}") for name in options.suites}
    for name, suite in chosen.items():
        if options.device == "cuda" and not getattr(suite, "ON_GPU", False):
            raise SystemExit(f"The suite {name} runs only on the host.")
    given = {field.name: getattr(options, field.name) for field in fields(Bench)}
    bench = Bench(**given | {"device": DEVICES[options.device]()})

    results = {name: [] for name in chosen}
    try:
        for name, suite in chosen.items():
            for item in suite.run(bench):
                results[name].append(item)
                print(item, file=sys.stderr)
    finally:  # a failure does not cost what was measured before it
        setting = report.setting(bench.device)
        print(setting, *map(report.markdown, results.values()), sep="\n\n")
        if options.json:
            options.json.write_text(json.dumps({"setting": setting} | results, indent=1))
    if not any(results.values()):
        raise SystemExit(f"No case matches {options.only}.")


if __name__ == "__main__":
    main()
