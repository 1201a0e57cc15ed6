"""Stands for compute-sanitizer and the process that it watches, in their words.

MOCK_SANITIZER names what goes wrong. Each call leaves its arguments and environment beside its log.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

REPORTS = {
    "memcheck": [
        "Invalid __global__ write of size 16 bytes",
        "    at {0}+0x130",
        "    by thread (1,0,0) in block (0,0,0)",
        "    Address 0x7f3a1c000010 is out of bounds",
    ],
    "racecheck": [
        "Error: Race reported between Write access at {0}+0x70",
        "    and Read access at {0}+0x90 [256 hazards]",
    ],
    "synccheck": [
        "Barrier error detected. Invalid arguments.",
        "    at {0}+0xd0",
        "    by thread (16,0,0) in block (0,0,0)",
    ],
}


def main(trouble, arguments):
    at = arguments.index("-m")
    options = dict(zip(arguments[: at - 1 : 2], arguments[1 : at - 1 : 2], strict=True))
    tool, log = options["--tool"], Path(options["--log-file"].replace("%%", "%"))
    call = {"options": options, "module": arguments[at + 1], "env": dict(os.environ)}
    log.with_suffix(".json").write_text(json.dumps(call))
    is_canary = call["module"].endswith("canary")
    entries = [f"quack_aot_{x}_0" for x in (["canary"] if is_canary else arguments[at + 4 :])]
    blamed = entries * 2 if is_canary or trouble == "errors" else []
    blamed = [] if trouble in ("blind", "refuses") else blamed
    report = REPORTS[tool]
    if trouble == "cannot patch":
        report = ["Internal Sanitizer Error: could not instrument {0}"]
    trouble = "" if is_canary and trouble != "refuses" else trouble

    lines = ["COMPUTE-SANITIZER", *(x.format(y) for y in blamed for x in [*report, ""])]
    lines += ['Error: Device not supported. Please refer to the "Supported Devices" section'] * (
        trouble == "refuses"
    )
    count = len(blamed) + (trouble in ("refuses", "miscounts"))
    hazards = f"RACECHECK SUMMARY: {count} hazards displayed ({count} errors, 0 warnings)"
    if trouble not in ("cut short", "hangs"):
        lines.append(hazards if tool == "racecheck" else f"ERROR SUMMARY: {count} errors")
    log.write_text("".join(f"========= {x}\n" for x in lines))

    if trouble == "hangs":
        subprocess.run([sys.executable, "-c", "import signal; signal.pause()"], check=False)
    if trouble == "crashes":
        sys.exit("RuntimeError: CUDA error: an illegal instruction\nSearch for it in the docs")
    if not is_canary:
        print(json.dumps({"planned": len(entries) + 1}))
        for x in entries:
            launched = [x.replace("quack_aot_", "other_") if trouble == "renamed" else x]
            print(json.dumps({"case": x, "right": trouble != "wrong", "launched": launched}))


if __name__ == "__main__":
    main(os.environ.get("MOCK_SANITIZER", ""), sys.argv[1:])
