"""`fusewright generate`."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any

from typer import Argument, Option

from fusewright.cli import options, terminal
from fusewright.errors import InputError
from fusewright.generate.folder import Folder
from fusewright.generate.generator import Generator
from fusewright.generate.sampling import Sampler
from fusewright.generate.text import Prompt, Tokenizer
from fusewright.ir.text import printable

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def generate(
    model: Annotated[
        str,
        Argument(
            metavar="MODEL",
            help="A decoder's folder, an .onnx file in one, or hf://owner/repo.",
            show_default=False,
        ),
    ],
    prompt: Annotated[
        str | None,
        Argument(
            metavar="[PROMPT]",
            help="By default, standard input. If that is a terminal, this is a chat.",
            show_default=False,
        ),
    ] = None,
    raw: Annotated[
        bool, Option("--raw", help="Continue the prompt as it is, without the chat template.")
    ] = False,
    system: Annotated[
        str | None, Option(metavar="TEXT", help="A system message for the chat template.")
    ] = None,
    max_tokens: Annotated[
        int, Option("--max-tokens", "-n", min=0, metavar="N", help="The most in one answer.")
    ] = 256,
    temperature: Annotated[
        float, Option(metavar="X", help="Above 0, tokens are drawn at random.")
    ] = 0,
    top_k: Annotated[int | None, Option(metavar="N", help="Draw among the N likeliest.")] = None,
    top_p: Annotated[
        float | None, Option(metavar="X", help="Draw among the likeliest that make up this share.")
    ] = None,
    seed: Annotated[
        int | None, Option(metavar="N", help="Makes the draws the same on each run.")
    ] = None,
    stop: Annotated[
        list[str] | None,
        Option(
            metavar="TOKEN", help="Stop at this token, besides the model's own. May be repeated."
        ),
    ] = None,
    backend: options.BackendName = "cpu",
    device: options.Device = None,
    arch: options.Arch = None,
    threads: options.Threads = None,
    precision: options.Precision = "fp32",
    passes: options.Passes = None,
    skip: options.Skip = None,
    json: options.Json = False,
) -> None:
    """Generate text with a decoder, or chat with it.

    \b
    Examples:
      fusewright generate smollm2 "Why is the sky blue?"
      fusewright generate smollm2/model_q4.onnx --temperature 0.7 --top-p 0.9
    """
    is_chat = prompt is None and sys.stdin.isatty()
    if is_chat and json:
        raise InputError("--json is for one answer. Give a prompt.")
    if raw and system is not None:
        raise InputError("--system needs the chat template. Leave out --raw.")
    Sampler(temperature, top_k, top_p, seed)  # What is wrong is said before the long compile.
    with terminal.progress(f"Loading {model}") as announce:
        tokenizer = Tokenizer(folder := Folder(model))
        stops = [*folder.token_ids("eos"), *map(tokenizer.token, stop or ())]
        raw = raw or (tokenizer.template is None and system is None)
        history = [] if system is None else [{"role": "system", "content": system}]

        def asked(text: str) -> Prompt:
            return text if raw else [*history, {"role": "user", "content": text}]

        first = asked("Hello" if is_chat else _piped() if prompt is None else prompt)
        tokenizer.encode(first)
        announce("Compiling")
        generator = Generator(
            model,
            threads=threads,
            backend=options.parse_device(backend, device, arch),
            precision=precision,
            **options.parse_passes(passes, skip),
        )
    how: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    tokens = partial(generator.tokens, max_tokens=max_tokens, stop=stops, **how)
    if is_chat:
        terminal.say("Ctrl-C ends an answer, and Ctrl-D the chat.", "dim", stderr=True)
        for line in _typed():
            try:
                text = _Answer(tokenizer, asked(line), tokens).show(interruptible=True)
            except InputError as error:
                terminal.say(f"Error: {error}", "red", stderr=True)
                continue
            history += [{"role": "user", "content": line}, {"role": "assistant", "content": text}]
    elif json:
        answer = _Answer(tokenizer, first, tokens)
        terminal.print_json({"model": model, "text": "".join(answer.pieces()), **answer.figures()})
    else:
        _Answer(tokenizer, first, tokens).show(interruptible=False)


def _piped() -> str:
    try:
        return sys.stdin.read()
    except UnicodeError as error:
        raise InputError(f"Standard input is not text ({error}). Give it in UTF-8.") from None


def _typed() -> Iterator[str]:
    while True:
        try:
            line = input("> ")
        except (EOFError, KeyboardInterrupt):
            print()
            return
        if line.strip():
            yield line


@dataclass
class _Answer:
    tokenizer: Tokenizer
    prompt: Prompt
    generate: Callable[[list[int]], Iterator[int]]
    tokens: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    """For each token. The first one's are those of the prompt."""

    def __post_init__(self) -> None:
        self._ids = self.tokenizer.encode(self.prompt)

    def _timed(self) -> Iterator[int]:
        start = time.perf_counter()
        for token in self.generate(self._ids):
            self.seconds.append(time.perf_counter() - start)
            self.tokens.append(token)
            yield token
            start = time.perf_counter()

    def pieces(self) -> Iterator[str]:
        after = self._ids if isinstance(self.prompt, str) else ()
        return self.tokenizer.pieces(self._timed(), after)

    def figures(self) -> dict[str, Any]:
        first, later = self.seconds[:1], self.seconds[1:]
        return {
            "tokens": self.tokens,
            "prompt_tokens": len(self._ids),
            "prompt_seconds": first[0] if first else None,
            "tokens_per_second": len(later) / sum(later) if later else None,
        }

    def show(self, *, interruptible: bool) -> str:
        """Print the text as it comes. The model's words cannot drive a terminal."""
        text, escapes = "", sys.stdout.isatty()
        try:
            for piece in self.pieces():
                text += piece
                shown = _CONTROLS.sub(lambda c: printable(c[0]), piece) if escapes else piece
                print(shown, end="", flush=True)
        except KeyboardInterrupt:
            if not interruptible:
                raise
        print(flush=True)
        seconds, rate = map(self.figures().get, ("prompt_seconds", "tokens_per_second"))
        summary = f"Prompt: {len(self._ids)} tokens" + (f" in {seconds:.2f} s" if seconds else "")
        summary += f". Answer: {len(self.tokens)} token{'s' * (len(self.tokens) != 1)}"
        summary += f", {rate:.1f} tokens per second." if rate else "."
        terminal.say(summary, "dim", stderr=True)
        return text
