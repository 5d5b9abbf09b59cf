"""The `nanoserve serve` subcommand. It imports the server lazily."""

import argparse
import gc
import ipaddress
import json
import os
import re
import signal
import socket
import sys
import threading
from typing import TYPE_CHECKING, Any

import nanoserve
from nanoserve.cli.adapters import add_adapter_flag, options_with_adapters
from nanoserve.cli.flags import add_engine_flags, add_template_flags
from nanoserve.config import EngineConfig
from nanoserve.server.limits import Timeouts
from nanoserve.support import checks
from nanoserve.support.guard import collector_paused
from nanoserve.support.log import logger

if TYPE_CHECKING:
    from nanoserve.engine import Engine

KEY_VARIABLE = "NANOSERVE_API_KEY"
# Token budgets. They are lower than the engine's defaults, because every stream has to wait while a
# prefill chunk is computed.
CPU_BUDGET = 256
GPU_BUDGET = 2048
_TIMEOUTS = {
    "client": "for a client to send a request, or to take more of a reply",
    "shutdown": "for open requests to finish after SIGTERM",
    "stall": "without progress before /health fails",
}
_EXIT_SECONDS = 4  # for the process to end by itself, after the time to shut down is over


def add_server_commands(commands: "argparse._SubParsersAction[Any]") -> None:
    serve = commands.add_parser("serve", allow_abbrev=False, help="serve OpenAI's API over HTTP")
    model = serve.add_mutually_exclusive_group(required=True)
    model.add_argument("model", nargs="?", help="a hub id, folder or GGUF file")
    model.add_argument("-m", "--model", dest="flagged", metavar="MODEL", help="the same, as a flag")
    serve.add_argument("--host", default="127.0.0.1", help="to listen on (default: %(default)s)")
    serve.add_argument("--port", type=int, default=8000, help="0 takes any (default: %(default)s)")
    serve.add_argument("--api-key", help=f"that requests must carry; or set {KEY_VARIABLE}")
    serve.add_argument("--served-model-name", help="the name for clients (default: the model's)")
    add_adapter_flag(serve)
    serve.add_argument(
        "--max-queue", type=int, default=1024, help="open choices before 429 (default: %(default)s)"
    )
    serve.add_argument(
        "--allowed-origins",
        type=_origins,
        action="extend",
        default=[],
        metavar="ORIGIN",
        help="let web pages from this origin, or * for any, call the server (CORS); repeatable",
    )
    serve.add_argument(
        "--allowed-hosts",
        type=_hosts,
        action="extend",
        default=[],
        metavar="NAME",
        help="a further name under which the server may be reached, or * for any; repeatable",
    )
    serve.add_argument(
        "--enable-auto-tool-choice", action="store_true", help="as in vLLM; it is always on here"
    )
    for name, meaning in _TIMEOUTS.items():
        serve.add_argument(
            f"--{name}-timeout",
            type=float,
            default=getattr(Timeouts(), name),
            metavar="SECONDS",
            help=f"{meaning} (default: %(default)s)",
        )
    add_template_flags(serve)
    add_engine_flags(serve)
    serve.set_defaults(run=_serve)


def _one_or_many(text: str) -> list[str]:
    """One value, or a JSON list of them as vLLM takes."""
    return list(map(str, json.loads(text))) if text.startswith("[") else [text]


def _hosts(text: str) -> list[str]:
    hosts = _one_or_many(text)
    for host in hosts:
        is_name = re.fullmatch(r"\*|(\*\.)?[\w-][\w.-]*", host, re.ASCII)
        is_ipv6 = re.fullmatch(r"([0-9a-fA-F]*:){2,}[0-9a-fA-F]*", host)
        if not (is_name or is_ipv6):
            forms = "example.org (with no port), *.example.org, or *"
            raise argparse.ArgumentTypeError(f"{host!r} is not like {forms}")
    return hosts


def _origins(text: str) -> list[str]:
    """A browser sends small letters, and no slash at the end."""
    origins = [origin.lower().rstrip("/") for origin in _one_or_many(text)]
    if not all(re.fullmatch(r"\*|[\w+.-]+://[^/\s]+", origin) for origin in origins):
        raise argparse.ArgumentTypeError(f"{text!r} is not like https://example.org, or *")
    return origins


def _serve(args: argparse.Namespace) -> int:
    try:
        from nanoserve.server.adapters import check_names
        from nanoserve.server.app import Server
        from nanoserve.server.template_defaults import TemplateDefaults
    except ImportError as error:
        raise ImportError(f"{error}. To serve, run: pip install 'nanoserve[server]'") from None
    key = os.environ.get(KEY_VARIABLE) if args.api_key is None else args.api_key
    if key is not None and not (key and all("!" <= letter <= "~" for letter in key)):
        raise ValueError("the API key must be printable ASCII without spaces, and not empty")
    checks.integer("--max-queue", args.max_queue, 1)
    seconds = {name: getattr(args, f"{name}_timeout") for name in _TIMEOUTS}
    for name, value in seconds.items():
        checks.number(f"--{name}-timeout", value, 0 if name == "shutdown" else 0.1, 10**6)
    timeouts = Timeouts(**seconds)
    model = args.flagged if args.model is None else args.model
    name = args.served_model_name or model
    options = options_with_adapters(args)
    check_names(name, args.lora_modules)
    # Bind the port first, to fail early: a model can take minutes to load.
    with _listen(args.host, args.port) as listener:
        engine = _start_engine(model, options)
        server = Server(
            engine,
            model=name,
            api_key=key,
            max_queue=args.max_queue,
            timeouts=timeouts,
            allowed_origins=args.allowed_origins,
            allowed_hosts=_allowed_hosts(args, listener),
            lora_modules=args.lora_modules,
            template=TemplateDefaults(args.chat_template, args.default_chat_template_kwargs),
        )

        def stop(number: int, _: object) -> None:
            if server.http.should_exit:
                os._exit(128 + number)  # nothing is stored, so nothing needs an orderly end
            server.http.should_exit = True
            logger.info("Stopping once open requests are answered. Signal again to stop now.")
            last_resort = threading.Timer(timeouts.shutdown + _EXIT_SECONDS, _give_up)
            last_resort.daemon = True
            last_resort.start()

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, stop)
        # After each kernel, the engine waits up to this long to get the GIL back from the HTTP
        # thread.
        sys.setswitchinterval(1e-4)
        # A full collection stops every thread, and is slow if it has to visit torch's objects.
        gc.freeze()
        host, port = listener.getsockname()[:2]
        logger.info(f"Serving {name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
        return 0 if server.run(listener) else 1


def _allowed_hosts(args: argparse.Namespace, listener: socket.socket) -> list[str]:
    """A server that is open to a network cannot know all its names, unless the flag gives them."""
    if args.allowed_hosts or ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        return [args.host, *args.allowed_hosts]
    return ["*"]


def _give_up() -> None:
    logger.error("A thread is stuck, so the server exits without waiting for it.")
    os._exit(1)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if not host:  # perhaps an unset shell variable; a socket would then listen on every network
        raise ValueError("--host is empty; to listen on every network, give 0.0.0.0")
    listener = socket.create_server((host, checks.integer("--port", port, 0, 65535)), family=family)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # send each token at once
    return listener


def _start_engine(model: str, options: dict[str, Any]) -> "Engine":
    with collector_paused():
        from nanoserve.backends.select import select_device
        from nanoserve.loading.resolve import default_budget
        from nanoserve.loading.resolved import Requirements

    config = EngineConfig.from_keywords(options)
    if config.max_num_batched_tokens is None and _writes_no_text(model, config):
        return nanoserve.Engine(model, **options)  # it has no streams to keep smooth
    needs = []
    if config.kv_policy is not None:
        from nanoserve.features.kv_policies.policy_set import PolicySet

        needs.append(Requirements(min_token_budget=PolicySet.of(config.kv_policy).least_budget))
    on_cpu = select_device(config).type == "cpu"
    budget = default_budget(CPU_BUDGET if on_cpu else GPU_BUDGET, needs)
    return nanoserve.Engine(model, **{"max_num_batched_tokens": budget, **options})


def _writes_no_text(model: str, config: EngineConfig) -> bool:
    with collector_paused():
        from nanoserve.builder import open_checkpoint
        from nanoserve.families.registry import family_for
        from nanoserve.loading.sources import is_gguf

    if is_gguf(model):  # opening one may download all its weights
        return False
    checkpoint = open_checkpoint(model, config.revision, config.download_dir)
    return checkpoint.embeds or family_for(checkpoint.name, checkpoint.config).config.is_encoder
