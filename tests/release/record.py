"""Writes `fixtures/` with the code of the released commit, 7cd2d7c. No test runs this.

    git worktree add ../released 7cd2d7c
    cd ../released && PYTHONPATH=$PWD python OUR_CHECKOUT/tests/release/record.py

Then `kapitsad` and `tests` below are the release's, and only `surface` is ours.
"""

import argparse
import dataclasses
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import tests.conftest  # noqa: F401  (it prepares MLX)

# isort: split
import mlx.core as mx
import surface
from surface import FIXTURES
from tokenizers import Tokenizer

from kapitsad import cli, hub
from kapitsad.kernels.backend import prepare
from kapitsad.kernels.fused.checks import UNFINISHED, Check, write_checks
from kapitsad.settings import FIELDS, load_settings
from tests.checkpoints import save_tiny
from tests.kernels.drafters.tiny import save_drafter, tiny_config
from tests.serving import KAPITSAD, serving

SETTINGS_FILE = f"""version = 1
dtype = "float32"
api_key = "{surface.KEY}"
max-context = 777
rows = [4, 8]
disk_cache = "64MB"
allowed_hosts = ["mac.example"]
wire = false
"""
SAMPLE_OF_METAVAR = {
    "ID_OR_FOLDER": "owner/name",
    "ADDRESS": "::1",
    "KEY": surface.KEY,
    "FILE": "/a/file",
    "NAME,...": "a.example,b.example",
    "ORIGIN,...": "https://a.example",
    "N,...": "2,32",
    "SIZE": "3GB",
}
QUESTION = {"role": "user", "content": "".join(f"Line {number} of a long question. " for number in range(9))}
FOLLOW_UP = [QUESTION, {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]


def samples(metavar):
    return [SAMPLE_OF_METAVAR.get(word, "3" if word.isupper() else word) for word in metavar.split("|")]


def command_lines(parser, words):
    """One for each subcommand, flag and choice."""
    actions = [action for action in parser._actions if not isinstance(action, argparse._HelpAction)]
    needed = [next(iter(action.choices or "3")) for action in actions if action.required and not action.option_strings]
    yield [*words, *needed]
    earlier = []
    for action in actions:
        values = [str(value) for value in action.choices or samples(action.metavar or "N")]
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from command_lines(subparser, [*words, name])
        elif not action.option_strings:
            yield from ([*words, *earlier, value] for value in values)
            earlier.append(values[0])
        else:
            forms = [[]] if action.nargs == 0 else [values] if action.nargs == "+" else [[value] for value in values]
            yield from ([*words, *needed, flag, *form] for flag in action.option_strings for form in forms)


def setting_values():
    """For each setting, what some texts mean."""
    return {
        name: {
            text: getattr(load_settings(None, {"KAPITSAD_HOME": "/absent", f"KAPITSAD_{name.upper()}": text}), name)
            for text in samples(field.metadata["metavar"])
        }
        for name, field in FIELDS.items()
    }


def save_models(folder):
    small = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 272, "head_dim": 16}
    small |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 2}
    save_tiny(folder / "attention", "qwen3", tokenizer=True, **small)
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    save_tiny(folder / "hybrid", "qwen3_5", tokenizer=True, **small, **heads)
    inner = {"mask_token_id": 270, "target_layer_ids": [0, 1]}
    save_drafter(folder / "drafter", tiny_config("dflash", **small, dflash_config=inner))
    for file in folder.glob("*/*.safetensors"):
        halved = {name: tensor.astype(mx.bfloat16) for name, tensor in mx.load(str(file)).items()}
        mx.eval(halved)
        mx.save_safetensors(str(file), halved, {"format": "mlx"})
    for file in folder.glob("*/tokenizer.json"):
        spelled = json.loads(file.read_text())
        markers = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
        vocabulary = spelled["model"]["vocab"]
        vocabulary |= {marker: vocabulary.pop(f"Ġw{index}") for index, marker in enumerate(markers, start=259)}
        tokenizer = Tokenizer.from_str(json.dumps(spelled))
        tokenizer.add_special_tokens(markers)
        tokenizer.save(str(file), pretty=False)


def record_model(models, home, name, drafter):
    """One life writes the files. A second reads them, and a third shows that it replied as it would without them."""
    flags = ["--drafter", models / drafter] if drafter else []
    with serving(models / name, *flags, home=home) as daemon, surface.client_of(daemon.url) as client:
        surface.chat(client, [QUESTION])
        seen = {"routes": sorted(surface.routes(client)), "metrics": sorted(surface.metrics(client))}
    fingerprints = [hub.fingerprint(models / folder) for folder in (name, drafter) if folder]
    budget, cache = surface.stored_names(name, fingerprints, prepare())
    shutil.copytree(home / cache, FIXTURES / "stored" / name)
    shutil.copy(home / budget, FIXTURES / "stored" / name / "budget.json")
    with serving(models / name, *flags, home=home) as daemon, surface.client_of(daemon.url) as client:
        curves, reply = surface.calibration(client), surface.chat(client, FOLLOW_UP)
    with serving(models / name, *flags, "--dtype", "float32") as daemon, surface.client_of(daemon.url) as client:
        assert surface.chat(client, FOLLOW_UP)["tokens"] == reply["tokens"]
    assert curves and reply["cached_tokens"]
    return {"fingerprints": fingerprints, "calibration": curves, "reply": reply}, seen


def record_plist(models, home):
    flags = ["--model", models / "hybrid", "--drafter", models / "drafter", "--port", "8123", "--max-batch", "3"]
    command = [*KAPITSAD, "service", "install", "--print", *flags]
    text = subprocess.check_output(command, env={"KAPITSAD_HOME": str(home)}, text=True)
    return text.replace(sys.executable, "/Users/YOU/python").replace(str(home.parent), "/Users/YOU")


def main(scratch):
    shutil.rmtree(FIXTURES, ignore_errors=True)
    save_models(FIXTURES / "models")
    models, home = surface.copy_models(scratch / "models"), scratch / "home"
    home.mkdir()
    attention, _ = record_model(models, with_settings(home), "attention", None)
    hybrid, seen = record_model(models, home, "hybrid", "drafter")
    with_settings(FIXTURES / "stored")
    checks = {"tree attention": Check(True, "it is faster"), "tree recurrence": Check(False, "it is slower")}
    write_checks(FIXTURES / "stored", checks | {"few-row product": UNFINISHED})
    (FIXTURES / "local.kapitsad.plist").write_text(record_plist(models, home))

    parsers = {name: surface.parser_of(name)._subparsers._group_actions[0].choices[name] for name in cli._COMMANDS}
    seen["commands"] = sorted({" ".join(line) for name in parsers for line in command_lines(parsers[name], [name])})
    for name, lines in seen.items():
        (FIXTURES / f"{name}.txt").write_text("".join(f"{line}\n" for line in lines))
    from_file = dataclasses.asdict(load_settings(None, {"KAPITSAD_HOME": str(home)}))
    recorded = {
        "settings": setting_values(),
        "settings_file": {name: value for name, value in from_file.items() if value != FIELDS[name].default},
        "follow_up": FOLLOW_UP,
        "attention": attention,
        "hybrid": hybrid,
    }
    lines = (f"{json.dumps(name)}: {json.dumps(value, default=str)}" for name, value in recorded.items())
    (FIXTURES / "recorded.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def with_settings(folder):
    (folder / "settings.toml").write_text(SETTINGS_FILE)
    return folder


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder).resolve())
