"""Streams: runs that carry some outputs into the next run's inputs."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import numpy_helper

import fusewright as fw
from tests.formats.models import parse

GROWING = """g (float[b, n] x, float[b, p] past, int64[1] at) => (float[b] y, float[b, ?] present) {
    present = Concat<axis = 1>(past, x)  one = Constant<value_ints = [1]>()
    total = ReduceSum<keepdims = 0>(present, one)  y = Gather(total, at) }"""
CARRY = {"present": "past"}


@pytest.fixture(scope="module")
def engine():
    return fw.compile(parse(GROWING))


def total(stream, *numbers, at=0, **more):
    (y,) = stream.run({"x": np.float32([numbers]), "at": [at], **more}).values()
    return y.item()


def test_a_growing_axis_starts_empty(engine):
    stream = engine.stream(carry=CARRY)
    assert [total(stream, 1, 2), total(stream, 3), total(stream, 4, 5)] == [3, 6, 15]
    stream.reset()
    assert stream.run({"x": np.float32([[1], [2]]), "at": [1]})["y"] == 2


def test_a_carried_input_may_be_given(engine):
    stream, seed = engine.stream(carry=CARRY), np.float32([[10, 20]])
    assert [total(stream, 1, past=seed), total(stream, 2)] == [31, 33]
    assert [total(stream, 3, past=seed), total(stream, 4)] == [33, 37]
    assert seed.tolist() == [[10, 20]]


def test_cutting_back(engine):
    stream = engine.stream(carry=CARRY)
    total(stream, 1, 2, 4, 8)
    stream._cut(2)
    assert total(stream, 16) == 19
    stream._cut(0)
    assert total(stream, 32) == 32


def test_a_failed_run_leaves_the_stream_as_it_was(engine):
    stream = engine.stream(carry=CARRY)
    for expected in (1, 2):
        with pytest.raises(fw.FusewrightError, match="got 5"):
            total(stream, 100, at=5)
        with pytest.raises(fw.FusewrightError, match="'x' is missing"):
            stream.run({"at": [0]})
        assert total(stream, 1) == expected


def test_streams_are_independent_across_threads(engine):
    def count(step):
        stream = engine.stream(carry=CARRY)
        return [total(stream, step) for _ in range(50)]

    with ThreadPoolExecutor(4) as pool:
        for step, totals in enumerate(pool.map(count, range(4))):
            assert totals == [step * n for n in range(1, 51)]


def test_a_stored_engine_streams(engine):
    stream = pickle.loads(pickle.dumps(engine)).stream(carry=CARRY)
    assert [total(stream, 1, 2), total(stream, 3)] == [3, 6]


def test_a_file_that_gives_past_and_new_positions_one_name():
    model = parse(GROWING.replace("[b, p]", "[b, n]")).SerializeToString()
    stream = fw.compile(model).stream(carry=CARRY)
    assert [total(stream, 1, 2), total(stream, 3)] == [3, 6]


@pytest.mark.parametrize("batch", ["b", "?"])
def test_an_lstm_in_pieces_equals_the_whole(batch):
    model = parse(f"""g (float[t, b, 3] x, float[1, {batch}, 4] h, float[1, {batch}, 4] c)
        => (float[t, 1, b, 4] y, float[1, ?, 4] hn, float[1, ?, 4] cn) {{
        y, hn, cn = LSTM<hidden_size = 4>(x, w, r, "", "", h, c) }}""")
    rng = np.random.default_rng(0)
    x, w, r = (rng.standard_normal(s, np.float32) for s in [(6, 2, 3), (1, 16, 3), (1, 16, 4)])
    model.graph.initializer.extend(map(numpy_helper.from_array, (w, r), "wr"))
    engine, zeros = fw.compile(model), np.zeros((1, 2, 4), np.float32)
    stream = engine.stream(carry={"hn": "h", "cn": "c"})
    pieces = [stream.run({"x": piece})["y"] for piece in np.split(x, [1, 4])]
    whole = engine.run({"x": x, "h": zeros, "c": zeros})["y"]
    np.testing.assert_allclose(np.concatenate(pieces), whole, atol=1e-6)


def test_an_axis_that_nothing_tells_must_be_given():
    model = parse(
        "g (float x, float[n] s) => (float[n] y, float[n] t) { t = Add(s, x) y = Neg(t) }"
    )
    stream, x = fw.compile(model).stream(carry={"t": "s"}), np.float32(1)
    with pytest.raises(fw.FusewrightError, match=r"axis 0\. Give it in the first run"):
        stream.run({"x": x})
    stream.run({"x": x, "s": [1.0, 2.0]})
    assert stream.run({"x": x})["y"].tolist() == [-3, -4]


@pytest.mark.parametrize(
    ("carry", "message"),
    [
        ({"past": "present"}, "no output 'past'"),
        ({"present": "paste"}, "no input 'paste'"),
        ({"y": "past"}, "cannot be carried"),
        ({"y": "at"}, "cannot be carried"),
        ({"present": "past", "y": "past"}, "from both"),
        (["present"], "not a list"),
    ],
)
def test_a_wrong_carry(engine, carry, message):
    with pytest.raises(fw.FusewrightError, match=message):
        engine.stream(carry=carry)
