"""A stand-in for launchctl, with one agent and no restarts. Its state is kept in the folder above the plist's.

As launchd does, it runs the plist's command line from / with no terminal and no environment but the plist's. Its
bootout returns before the process has gone, and its bootstrap fails until then.
"""

import json
import os
import plistlib
import signal
import subprocess
import sys
from pathlib import Path

STATE = Path.home() / "Library" / "job.json"
UNLOADING = STATE.with_name("unloading")


def save(**job):
    STATE.with_suffix(".new").write_text(json.dumps(job))
    STATE.with_suffix(".new").replace(STATE)


def supervise(plist_file):
    plist = plistlib.loads(Path(plist_file).read_bytes())
    with open(plist["StandardOutPath"], "ab") as stdout, open(plist["StandardErrorPath"], "ab") as stderr:
        arguments, environment = plist["ProgramArguments"], plist["EnvironmentVariables"]
        process = subprocess.Popen(arguments, env=environment, cwd="/", stdout=stdout, stderr=stderr)
    save(pid=process.pid, exit="(never exited)")
    print(flush=True)
    save(pid=None, exit=process.wait())


def loaded_job():
    job = json.loads(STATE.read_text()) if STATE.exists() else None
    if job and job["pid"] is None and UNLOADING.exists():
        STATE.unlink()
        UNLOADING.unlink()
        return None
    return job


def main(verb, target, *rest):
    if verb == "supervise":
        return supervise(target)
    assert target == f"gui/{os.getuid()}" + ("" if verb == "bootstrap" else "/local.kapitsad")
    job = loaded_job()
    if verb == "bootstrap":
        if job:
            return "Bootstrap failed: 5: Input/output error"
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        supervisor = subprocess.Popen([sys.executable, __file__, "supervise", *rest], start_new_session=True, **streams)
        return 0 if supervisor.stdout.readline() else "Bootstrap failed: 78"
    if not job:
        return 113
    if verb == "print":
        running = f"state = running\n\tpid = {job['pid']}" if job["pid"] else "state = not running"
        print(f"{target} = {{\n\t{running}\n\tlast exit code = {job['exit']}\n}}")
    else:
        assert verb == "bootout"
        UNLOADING.touch()
        if job["pid"]:
            os.kill(job["pid"], signal.SIGTERM)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
