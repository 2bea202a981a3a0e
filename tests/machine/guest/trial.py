"""What every trial in the guest needs: commands, the manual's steps, and a list of steps that stops at the first failure."""

import re
import subprocess
import time
import traceback
from pathlib import Path

# Emulation is slow, and slower on a busy machine. A wait takes this long only if it fails.
PATIENCE = 600


def sh(script, fails=False, stdin=""):
    """Returns both outputs of `script`, which must fail if and only if `fails`."""
    ended = subprocess.run(
        ["bash", "-ec", script],
        input=stdin, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=2 * PATIENCE,
    )
    assert bool(ended.returncode) == fails, f"exit status {ended.returncode} of:\n{script}\n{ended.stdout}"
    return ended.stdout


def expect(part, text):
    assert part in text, f"no {part!r} in:\n{text}"


def wait_until(what, condition, pause=0.5):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(pause)
    return value


def blocks(page, heading):
    """The language and the text of each code block between a heading and the next."""
    text = Path(page).read_text()
    section = re.search(rf"^##+ {heading}\n(.*?)(?=^##+ |\Z)", text, re.M | re.S)
    return re.findall(r"^```(\w+)\n(.*?)^```", section[1], re.M | re.S)


def follow(blocks, before=""):
    """Saves each file, runs each script after `before`, and finds each line of output in what the last script printed."""
    printed = ""
    for language, text in blocks:
        if language == "sh":
            printed = sh(f"{before}\n{text}")
        elif language == "text":
            for line in text.splitlines():
                expect(line, printed)
        else:
            Path(text.splitlines()[0].removeprefix("# ")).write_text(text)
    return printed


def play(steps, report):
    """Runs the steps in order, since each builds on the one before. After a failure, prints the output of `report`."""
    for step in steps:
        began = time.monotonic()
        try:
            step()
        except Exception:
            print(f"FAILED {step.__name__}\n{traceback.format_exc()}")
            subprocess.run(["bash", "-c", report])
            raise SystemExit(1)
        print(f"ok {step.__name__} ({time.monotonic() - began:.0f} s)")
