"""The packaged gateway, as systemd and the installed manual know it."""

import json
import urllib.request

from trial import blocks, follow, sh

MANUAL = "/mnt/installing.md"
REPORT = "systemctl --no-pager --lines 0 status 'snigate*'; journalctl --no-pager --lines 30 --unit snigate"


def follow_manual(heading):
    return follow(blocks(MANUAL, heading))


def unit(key, name="snigate"):
    return sh(f"systemctl show --value --property {key} {name}").strip()


def upgrade_by_hand():
    old = unit("MainPID")
    follow(blocks(MANUAL, "Upgrading the package")[-1:])
    assert unit("MainPID") != old


def journal():
    return sh("journalctl --sync; journalctl --output cat --unit snigate")


def admin(path):
    with urllib.request.urlopen(f"http://127.0.0.1:9901{path}") as answer:
        return answer.read().decode()


def connections():
    return json.loads(admin("/connections"))["connections"]
