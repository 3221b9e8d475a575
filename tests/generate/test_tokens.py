"""`Generator.tokens`."""

import gc
import json
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

import fusewright as fw
from fusewright.engine.stream import Stream
from fusewright.formats.onnx.files import Stored
from fusewright.generate.generator import CHUNK
from fusewright.generate.last_row import with_last_row
from fusewright.generate.sampling import Sampler
from tests.formats.models import floats, parse, run
from tests.generate.support import CONTEXT, MODEL, VOCABULARY, greedy, write_folder

PROMPT = [5, 80, 13, 200, 7]


def tokens(generator, prompt, count, **more):
    return list(generator.tokens(prompt, **{"max_tokens": count, "stop": ()} | more))


@pytest.fixture
def fed(monkeypatch):
    """The number of tokens in each run."""
    counts, run = [], Stream.run

    def counted(stream, inputs):
        counts.append(inputs["input_ids"].size)
        return run(stream, inputs)

    monkeypatch.setattr(Stream, "run", counted)
    return counts


def test_greedy_tokens(generator):
    assert len(set(expected := greedy(PROMPT, 40))) > 20
    assert tokens(generator, PROMPT, 40) == tokens(generator, np.array([PROMPT]), 40) == expected
    assert tokens(generator, PROMPT, 0) == []


def test_a_long_prompt_is_read_in_chunks_until_the_context_is_full(generator, fed):
    prompt = np.random.default_rng(0).integers(VOCABULARY, size=CONTEXT - 2).tolist()
    assert tokens(generator, prompt, 10) == greedy(prompt, 3)
    assert fed == [CHUNK, len(prompt) - CHUNK, 1, 1]


def test_a_shared_prefix_is_kept(generator, fed):
    answer = tokens(generator, PROMPT, 4)
    for prompt, new in [([*PROMPT, *answer, 9], 2), ([*PROMPT[:3], 1, 2], 2), (PROMPT[:2], 1)]:
        fed.clear()
        assert tokens(generator, prompt, 3) == greedy(prompt, 3)
        assert fed == [new, 1, 1]


def test_a_cache_that_the_model_trims_is_not_cut_back(tmp_path):
    window = """g (int64[1, 1] input_ids, int64[1, p] past_ids)
        => (float[1, 1, 258] logits, int64[1, ?] present_ids)
        <int64[1] one = {1}, int64[1] back = {-2}, int64[1] end = {9999}> {
        all = Concat<axis = 1>(past_ids, input_ids)  present_ids = Slice(all, back, end, one)
        sum = ReduceSum(all, one)  x = Gather(table, sum)  logits = MatMul(x, head) }"""
    generator = fw.Generator(write_folder(tmp_path, window))
    first = tokens(generator, [1, 2, 3], 1)
    assert tokens(generator, [1, 2, 3, 4, 5], 1) != first == tokens(generator, [1, 2, 3], 1)


def test_a_model_without_a_cache(tmp_path):
    lines = MODEL.replace("position_ids,\n", "position_ids)\n").splitlines()
    text = "\n".join(line for line in lines if "past_key" not in line)
    text = text.replace(', float[b, ?, 32] "present.0.key", float[b, ?, 32] "present.0.value"', "")
    text = text.replace('"present.0.key"', "k").replace('"present.0.value"', "v")
    assert tokens(fw.Generator(write_folder(tmp_path, text)), PROMPT, 5) == greedy(PROMPT, 5)


def test_calls_may_overlap(generator):
    prompts = [PROMPT, PROMPT[:2], PROMPT[::-1]]
    expected = [greedy(prompt, 12) for prompt in prompts]
    running = [generator.tokens(prompt, max_tokens=12, stop=()) for prompt in prompts]
    assert list(map(list, zip(*zip(*running, strict=True), strict=True))) == expected
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda p: tokens(generator, p, 12), prompts * 3)) == expected * 3


def test_an_interrupt_just_after_a_run(generator, monkeypatch):
    tokens(generator, PROMPT, 1)
    longer, run = [*PROMPT, 1, 2, 3], Stream.run

    def interrupted(*given):
        run(*given)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Stream, "run", interrupted)
        tokens(generator, longer, 1)
    assert tokens(generator, longer, 8) == greedy(longer, 8)


def test_stop_tokens(folder):
    answer = greedy(PROMPT, 6)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, answer[4]]}))
    generator = fw.Generator(folder / "model.onnx", skip=["attention"])
    assert tokens(generator, PROMPT, 6, stop=None) == answer[:4]
    assert tokens(generator, PROMPT, 6, stop=[answer[2]]) == answer[:2]
    assert tokens(generator, PROMPT, 6) == answer


def test_a_seed_fixes_the_draws(generator):
    first, again, other = (tokens(generator, PROMPT, 20, temperature=1, seed=n) for n in (1, 1, 2))
    assert first == again != other
    for narrow in ({"top_k": 1}, {"top_p": 1e-9}, {"temperature": 1e-320}):
        assert tokens(generator, PROMPT, 9, **{"temperature": 2} | narrow) == greedy(PROMPT, 9)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (1, None, None, [1, 4, 0, 2, 3]),
        (0.5, 9, 1, [1, 16, 0, 4, 9]),
        (1, 3, None, [0, 4, 0, 2, 3]),
        (1, None, 0.75, [0, 4, 0, 2, 3]),
        (1, 3, 0.75, [0, 4, 0, 0, 3]),
    ],
)
def test_the_odds_of_a_draw(temperature, top_k, top_p, weights):
    logits = np.float32([0, np.log(4), -np.inf, np.log(2), np.log(3)]) + 100
    sampler = Sampler(temperature, top_k, top_p, seed=0)
    drawn = Counter(sampler(logits) for _ in range(4000))
    assert sorted(drawn) == np.flatnonzero(weights).tolist()
    shares = [drawn[token] / 4000 for token in range(5)]
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.025)


def test_logits_that_are_not_numbers():
    with pytest.raises(fw.FusewrightError, match="logits hold nan"):
        Sampler(0, None, None, None)(np.float32([1, np.nan, 2]))


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([], {}, "empty"),
        ([1] * (CONTEXT + 1), {}, "301 tokens, and the model's context holds 300"),
        ([1, VOCABULARY], {}, "id 258, and the model's vocabulary has the ids 0 to 257"),
        ([-1], {}, "id -1"),
        ([1.0], {}, "whole numbers"),
        ("text", {}, "use Generator.text"),
        ([1], {"stop": [999]}, "`stop` holds the id 999"),
        ([1], {"max_tokens": -1}, "max_tokens must"),
        ([1], {"temperature": float("nan")}, "temperature must"),
        ([1], {"top_k": 0}, "top_k must"),
        ([1], {"top_p": 1.5}, "top_p must"),
        ([1], {"seed": "a"}, "seed must"),
    ],
)
def test_a_bad_call_fails_before_it_is_iterated(generator, ids, options, message):
    with pytest.raises(fw.FusewrightError, match=message):
        generator.tokens(ids, **options)


def test_folders_that_will_not_do(folder):
    def refused(model, message):
        with pytest.raises(fw.FusewrightError, match=message):
            fw.Generator(model)

    refused(folder / "absent", "no folder or file")
    refused(b"", "not a bytes")
    refused("hf://owner", "names no model")
    (folder / "model.onnx").rename(folder / "a.onnx")
    onnx.save(parse("g (float[n] x) => (float[n] y) { y = Neg(x) }"), folder / "b.onnx")
    refused(folder, "holds 'a.onnx', 'b.onnx'")
    refused(folder / "b.onnx", "no decoder-only model of a known form: it takes x")
    (folder / "config.json").write_text("{")
    refused(folder / "a.onnx", "Cannot read config.json")


@pytest.mark.parametrize("address", ["", "/", "/onnx", "/onnx/model.onnx"])
def test_a_repository_on_the_hub(folder, address, monkeypatch):
    def download(repo, file, repo_type, revision):
        assert (repo, revision) == ("owner/repo", "v2")
        if not (folder / file).is_file():
            raise EntryNotFoundError(file)
        return folder / file

    (folder / "onnx").mkdir()
    (folder / "model.onnx").rename(folder / "onnx/model.onnx")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    generator = fw.Generator(f"hf://owner/repo@v2{address}")
    assert tokens(generator, PROMPT, 3) == greedy(PROMPT, 3)
    with pytest.raises(fw.FusewrightError, match="context holds 300"):
        generator.tokens([1] * 301)


def test_a_hub_that_does_not_answer(monkeypatch):
    def download(*given, **more):
        raise LocalEntryNotFoundError("offline")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(fw.FusewrightError, match="the hub did not answer"):
        fw.Generator("hf://owner/repo")


def test_the_weights_of_the_file_are_not_kept(folder, monkeypatch):
    read, array = {}, Stored.array

    def noted(stored, tensor):
        read[tensor.name] = weakref.ref(data := array(stored, tensor))
        return data

    monkeypatch.setattr(Stored, "array", noted)
    generator = fw.Generator(folder)
    gc.collect()
    assert [name for name in ("table", "wq", "head") if read[name]() is not None] == []
    assert tokens(generator, PROMPT, 2) == greedy(PROMPT, 2)


@pytest.mark.parametrize(
    ("body", "rows"),
    [
        ("h = LayerNormalization(x, g)  p = MatMul(h, w)  y = Add(p, x)", 1),
        ("f = Flatten<axis = 2>(x)  p = Gemm(f, w, g)  s = Shape(x)  y = Reshape(p, s)", 1),
        ("m = ReduceMean<axes = [2]>(x)  h = Div(x, m)  p = MatMul(h, w)  y = Tanh(p)", 1),
        ("p = MatMul(x, w)  m = ReduceMean<axes = [1]>(p)  y = Sub(p, m)", 5),
        ("p = MatMul(x, w)  t = Transpose<perm = [0, 2, 1]>(p)  s = MatMul(p, t)  y = Neg(s)", 5),
    ],
)
def test_only_the_last_row_is_computed_where_that_is_the_same(body, rows):
    text = f"g (float[1, 5, 4] x, float[4, 4] w, float[4] g) => (float[?, ?, ?] y) {{ {body} }}"
    graph, rng = fw.load(parse(text, 17)), np.random.default_rng(0)
    feed = {value.name: floats(rng, *value.shape) for value in graph.inputs}
    last = with_last_row(graph, "y", ())
    np.testing.assert_allclose(run(last, feed)[0], run(graph, feed)[0][:, -1:], rtol=1e-6)
    assert next(n for n in last.nodes if n.op.name == "MatMul").output.shape[-2] == rows
