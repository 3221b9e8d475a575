"""`Generator.text`, and `fusewright generate`."""

import io
import sys

import pytest

import fusewright as fw
from fusewright.cli import app
from fusewright.generate.folder import Folder
from fusewright.generate.text import Tokenizer
from tests.cli.support import call, report
from tests.generate.support import BOS, CONTEXT, EOS, greedy

pytest.importorskip("tokenizers", reason="the generate extra is not installed")
pytest.importorskip("jinja2", reason="the generate extra is not installed")

HELLO = [{"role": "user", "content": "Hi"}]
HELLO_IDS = [BOS, *b"user: Hi", EOS, *b"assistant: "]


@pytest.fixture
def tokenizer(folder):
    return Tokenizer(Folder(folder))


def test_the_chat_template(tokenizer):
    assert tokenizer.encode(HELLO) == HELLO_IDS
    assert [tokenizer.encode("Hi"), tokenizer.encode("")] == [[*b"Hi"], [BOS]]


def test_pieces_are_whole_characters(tokenizer):
    text = " a é 語 🙂"
    assert list(tokenizer.pieces(text.encode(), after="語".encode())) == list(text)
    assert list(tokenizer.pieces([*b"a", BOS, *b" b", *"語".encode()[:2]])) == ["a", " ", "b"]
    assert "".join(tokenizer.pieces(b" a")) == "a"


def test_text_is_that_of_the_tokens(generator, tokenizer):
    for prompt, ids, after in [("Hi", [*b"Hi"], b"Hi"), (HELLO, HELLO_IDS, ())]:
        expected = list(tokenizer.pieces(greedy(ids, 30), after))
        assert expected and list(generator.text(prompt, max_tokens=30, stop=())) == expected


def test_a_stop_token_may_be_named(generator):
    answer = greedy([1, 2], 30)
    at = next(i for i, token in enumerate(answer) if i and token < 128)
    assert list(generator.tokens([1, 2], stop=["</s>", chr(answer[at])])) == answer[:at]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([1, 2], {}, "use Generator.tokens"),
        ([], {}, "list of messages"),
        ("\ud800", {}, "not valid text"),
        ([{"role": "tool", "content": ""}], {}, "refuses these messages: No tools"),
        ("a", {"stop": "two"}, "'two' is 3 tokens"),
    ],
)
def test_a_bad_prompt(generator, prompt, options, message):
    with pytest.raises(fw.FusewrightError, match=message):
        generator.text(prompt, **options)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% if %}", "TemplateSyntaxError"),
    ],
)
def test_a_template_runs_in_the_sandbox(folder, template, message):
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(fw.FusewrightError, match=f"chat template .* failed \\({message}"):
        Tokenizer(Folder(folder)).encode(HELLO)


def test_what_is_missing_is_named(folder, monkeypatch):
    (folder / "tokenizer_config.json").unlink()
    assert "no chat template" in call("generate", folder, "a", "--system", "b", status=2).output
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert "fusewright[generate]" in call("generate", folder, "a", status=2).output
    (folder / "tokenizer.json").unlink()
    generator = fw.Generator(folder)
    assert list(generator.tokens([1], max_tokens=2)) == greedy([1], 2)
    with pytest.raises(fw.FusewrightError, match=r"has no tokenizer\.json"):
        generator.text("a")


def test_the_command(folder):
    answer = report("generate", folder, "Hi", "-n", 8)
    assert (answer["tokens"], answer["prompt_tokens"]) == (greedy(HELLO_IDS, 8), len(HELLO_IDS))
    assert report("generate", folder, "Hi", "-n", 8, "--raw")["tokens"] == greedy(b"Hi", 8)
    printed = call("generate", folder, "Hi", "-n", 8)
    assert printed.stdout_bytes.decode() == answer["text"] + "\n"
    assert printed.stderr.endswith("tokens per second.\n")


def test_without_a_prompt_it_reads_a_pipe_or_chats(folder, monkeypatch, capsys):
    prompts, tokens = [], fw.Generator.tokens

    def scripted(generator, ids, **options):
        tokens(generator, ids, **options)
        prompts.append(ids)
        return iter(b"O\x1bK")

    monkeypatch.setattr(fw.Generator, "tokens", scripted)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi"))
    app(["generate", str(folder)], standalone_mode=False)
    monkeypatch.setattr(sys, "stdin", typed := io.StringIO(f"Hi\n\n{'x' * CONTEXT}\nBye\n"))
    typed.isatty = lambda: True
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    app(["generate", str(folder)], standalone_mode=False)
    second = [*HELLO_IDS, *b"O\x1bK", EOS, *b"user: Bye", EOS, *b"assistant: "]
    assert prompts == [HELLO_IDS, HELLO_IDS, second]
    printed = capsys.readouterr()
    assert printed.out.count("O\\x1bK") == 2 and "context holds 300" in printed.err
