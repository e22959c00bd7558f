"""`kapitsad connect`: a client's settings, filled in from the running daemon."""

import argparse
import http.client
import json
import os
import shlex
import sys
import urllib.error
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import urlsplit

from kapitsad.errors import Refused
from kapitsad.process.launchd import daemon_settings

_PATIENCE_MS = 30 * 60 * 1000  # for a long first prompt on a slow machine
Sections = dict[str, str]
"""Settings, by where they go."""


@dataclass(frozen=True)
class Daemon:
    url: str
    model: str
    context_tokens: int
    key: str | None

    @property
    def v1(self) -> str:
        return f"{self.url}/v1"

    @property
    def any_key(self) -> str:
        """Most clients insist on a key, even for a daemon that has none."""
        return self.key or "unused"

    @property
    def output_tokens(self) -> int:
        """Clients keep this much of the context free for the reply."""
        return min(32000, self.context_tokens // 4)


def _json(value: object) -> str:
    """A JSON string is also a TOML and a YAML string."""
    return json.dumps(value, indent=2, ensure_ascii=False)


def _exports(**variables: object) -> str:
    return "\n".join(f"export {name}={shlex.quote(str(value))}" for name, value in variables.items())


def _claude_code(daemon: Daemon) -> Sections:
    # Claude Code ignores the context size given for a claude- model. The daemon answers to any name.
    model = f"local/{daemon.model}" if daemon.model.startswith("claude-") else daemon.model
    settings = _exports(
        ANTHROPIC_BASE_URL=daemon.url,
        ANTHROPIC_AUTH_TOKEN=daemon.any_key,
        ANTHROPIC_MODEL=model,
        **{f"ANTHROPIC_DEFAULT_{size}_MODEL": model for size in ("HAIKU", "SONNET", "OPUS")},
        CLAUDE_CODE_MAX_CONTEXT_TOKENS=daemon.context_tokens,
        CLAUDE_CODE_ATTRIBUTION_HEADER=0,
        API_TIMEOUT_MS=_PATIENCE_MS,
        CLAUDE_STREAM_IDLE_TIMEOUT_MS=_PATIENCE_MS,
    )
    return {"In the shell that starts claude": settings}


def _codex(daemon: Daemon) -> Sections:
    config = (
        f"model = {_json(daemon.model)}\n"
        f"model_context_window = {daemon.context_tokens}\n"
        'model_provider = "kapitsad"\n\n'
        "[model_providers.kapitsad]\n"
        'name = "kapitsad"\n'
        f"base_url = {_json(daemon.v1)}\n"
        'wire_api = "responses"'
    )
    if not daemon.key:
        return {"In ~/.codex/config.toml": config}
    return {
        "In ~/.codex/config.toml": f'{config}\nenv_key = "KAPITSAD_API_KEY"',
        "In the shell that starts codex": _exports(KAPITSAD_API_KEY=daemon.key),
    }


def _opencode(daemon: Daemon) -> Sections:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": daemon.v1, "apiKey": daemon.any_key},
        "models": {daemon.model: {"limit": {"context": daemon.context_tokens, "output": daemon.output_tokens}}},
    }
    return {"In opencode.json": _json({"model": f"kapitsad/{daemon.model}", "provider": {"kapitsad": provider}})}


def _cline(daemon: Daemon) -> Sections:
    flags = ["--apikey", daemon.any_key, "--modelid", daemon.model, "--baseurl", daemon.v1]
    where = f"Run once, then set the context window to {daemon.context_tokens} in Cline's settings"
    return {where: shlex.join(["cline", "auth", "--provider", "openai-compatible", *flags])}


def _continue(daemon: Daemon) -> Sections:
    config = (
        "name: kapitsad\nversion: 1.0.0\nschema: v1\nmodels:\n"
        "  - name: kapitsad\n"
        "    provider: openai\n"
        f"    model: {_json(daemon.model)}\n"
        f"    apiBase: {_json(daemon.v1)}\n"
        f"    apiKey: {_json(daemon.any_key)}\n"
        "    capabilities: [tool_use]\n"
        "    defaultCompletionOptions:\n"
        f"      contextLength: {daemon.context_tokens}"
    )
    return {"In ~/.continue/config.yaml": config}


def _aider(daemon: Daemon) -> Sections:
    model = f"openai/{daemon.model}"
    limits = {"max_input_tokens": daemon.context_tokens, "max_output_tokens": daemon.output_tokens}
    return {
        "In the shell that starts aider": _exports(
            OPENAI_API_BASE=daemon.v1, OPENAI_API_KEY=daemon.any_key, AIDER_MODEL=model
        ),
        "In ~/.aider.model.metadata.json": _json({model: {**limits, "litellm_provider": "openai", "mode": "chat"}}),
    }


def _zed(daemon: Daemon) -> Sections:
    models = [{"name": daemon.model, "max_tokens": daemon.context_tokens}]
    predictions = {"api_url": f"{daemon.v1}/completions", "model": daemon.model, "prompt_format": "qwen"}
    settings = {
        "language_models": {"openai_compatible": {"kapitsad": {"api_url": daemon.v1, "available_models": models}}},
        "edit_predictions": {"provider": "open_ai_compatible_api", "open_ai_compatible_api": predictions},
    }
    return {
        "In Zed's settings.json (change prompt_format if the model is not a Qwen)": _json(settings),
        "As the provider's API key, in Zed's agent settings": daemon.any_key,
    }


def _llama_vscode(daemon: Daemon) -> Sections:
    key = {"llama-vscode.api_key": daemon.key} if daemon.key else {}
    return {"In VS Code's settings.json": _json({"llama-vscode.endpoint": daemon.url, **key})}


def _xcode(daemon: Daemon) -> Sections:
    if daemon.key:
        raise Refused("Xcode's Locally Hosted provider sends no key; run the daemon on loopback without one")
    return {"In Settings, Intelligence, add a Locally Hosted provider": f"Port: {urlsplit(daemon.url).port or 80}"}


CLIENTS: dict[str, Callable[[Daemon], Sections]] = {
    "aider": _aider,
    "claude-code": _claude_code,
    "cline": _cline,
    "codex": _codex,
    "continue": _continue,
    "llama.vscode": _llama_vscode,
    "opencode": _opencode,
    "xcode": _xcode,
    "zed": _zed,
}


def find_daemon(url: str, key: str | None) -> Daemon:
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        request = urllib.request.Request(f"{url}/v1/models")
        if key:
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        with opener.open(request, timeout=10) as response:
            card = json.load(response)["data"][0]
        return Daemon(url, str(card["id"]), int(card["context_length"]), key)
    except urllib.error.HTTPError as error:
        error.close()
        remedies = {401: "set KAPITSAD_API_KEY to its key", 503: "it is still starting, so try again shortly"}
        raise Refused(f"{url} answered {error.code}; {remedies.get(error.code, 'check the address')}") from None
    except OSError as error:
        cause = getattr(error, "reason", error)
        raise Refused(f"no daemon answers at {url} ({cause}); start one with `kapitsad serve`, or give --url") from None
    except (LookupError, TypeError, ValueError, http.client.HTTPException):
        raise Refused(f"{url} is not the address of a kapitsad daemon") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("client", metavar="CLIENT", choices=CLIENTS, help=", ".join(CLIENTS))
    parser.add_argument("--url", help="the daemon's address (default: from the service or the settings)")


def run(args: argparse.Namespace) -> int:
    key = os.environ.get("KAPITSAD_API_KEY")
    if args.url:  # this machine's stored key is not for another daemon
        daemon = find_daemon(args.url, key)
    else:
        settings = daemon_settings()
        daemon = find_daemon(settings.base_url, key or settings.read_key())
    for where, text in CLIENTS[args.client](daemon).items():
        print(f"# {where}:", file=sys.stderr, flush=True)  # so that the settings alone can be piped
        print(text, flush=True)
    return 0
