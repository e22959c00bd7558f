import json
import subprocess
import sys

from kapitsad.telemetry import logs

SCRIPT = """
import logging, pathlib, sys, structlog
from kapitsad.telemetry import logs
from kapitsad.config import settings

logs.FILE_BYTES = 2000
logs.configure(settings.Settings(log_file=pathlib.Path(sys.argv[1])))
log = structlog.get_logger("kapitsad.test")
for number in range(200):
    log.info("line", number=number)
log.debug("hidden")
try:
    prompt = "".join(reversed("terces"))
    raise ValueError("broken")
except ValueError:
    logging.getLogger("a.library").exception("failed")
"""


def test_the_file_holds_json_lines_and_rotates(tmp_path):
    file = tmp_path / "logs" / "kapitsad.log"
    subprocess.run([sys.executable, "-c", SCRIPT, file], check=True)
    assert len(list(file.parent.iterdir())) == 1 + logs.NUM_OLD_FILES
    lines = [line for name in ("kapitsad.log.1", file.name) for line in file.with_name(name).read_text().splitlines()]
    last, failure = map(json.loads, lines[-2:])
    assert last["number"] == 199
    assert "ValueError: broken" in failure["exception"]
    assert "secret" not in lines[-1]


def test_a_tail_gives_each_whole_line_once_across_a_rotation(tmp_path):
    file = tmp_path / "log"
    tail = logs.Tail(file)
    assert tail.read() == []
    file.write_text("one\ntw")
    assert tail.read() == ["one"]
    file.write_text("one\ntwo\n")
    file.rename(tmp_path / "log.1")
    file.write_text("three\n")
    assert tail.read() == ["two", "three"]
    assert tail.read() == []


def test_stored_lines_are_made_readable():
    line = json.dumps({"url": "here", "event": "ready", "level": "info", "timestamp": "12:00"})
    assert logs.readable(line, colors=False) == "12:00 [info] ready url=here"
    assert logs.readable("Segmentation fault", colors=False) == "Segmentation fault"
