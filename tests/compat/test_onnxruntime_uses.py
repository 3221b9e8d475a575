"""Programs that run alike on the stand-in and on ONNX Runtime, and the few that do not."""

import numpy as np
import onnx
import pytest

import fusewright.compat.onnxruntime as ours
from fusewright.compat.onnxruntime import session as our_session
from fusewright.compat.onnxruntime.amendments import DATA_FOLDER
from tests.formats.models import parse

X = np.float32([1, 2])


@pytest.fixture(params=["ours", "real"])
def ort(request):
    if request.param == "ours":
        return ours
    return pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")


def scaling():
    model = parse("""g (float[n] x, float[n] z) => (float[?] y) {
        both = Concat<axis = 0>(x, z)  y = Mul(both, w) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([2]), "w"))
    return model


def scaled(session):
    """The second call needs a variant."""
    return [session.run(None, {"x": X, "z": z})[0].tolist() for z in (X, X[:1])]


def opened(ort, text):
    return ort.InferenceSession(parse(text).SerializeToString())


DOUBLING = "g (float[n] x) => (float[n] y) { y = Add(x, x) }"


def test_a_value_shares_its_memory(ort):
    x = X.copy()
    value = ort.OrtValue.ortvalue_from_numpy(x)
    views = [np.asarray(value), np.from_dlpack(value)]
    views += [ort.OrtValue.from_dlpack(given).numpy() for given in (x, x.__dlpack__(), value)]
    value.update_inplace(np.float32([[3, 4]]))
    assert [view.tolist() for view in views] == [[3, 4]] * 5
    assert np.asarray(value, np.int8).tolist() == [3, 4]
    assert not np.shares_memory(np.array(value), x)
    facts = value.has_value(), value.is_sparse_tensor(), value.is_tensor_sequence()
    assert (*facts, value.tensor_size_in_bytes()) == (True, False, False, 8)


def test_types_and_devices(ort):
    bits = np.uint16([0x3F80])
    value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    assert (value.data_type(), value.data_ptr()) == ("tensor(bfloat16)", bits.ctypes.data)
    value = opened(ort, DOUBLING).create_ortvalue_from_shape_and_type([2, 3], np.int32, "cpu")
    assert (value.data_type(), value.shape()) == ("tensor(int32)", [2, 3])
    cpu = ort.OrtDevice.make("cpu", 0)
    assert {cpu.device_id(), cpu.device_type(), cpu.device_vendor_id()} == {0}


def test_an_output_is_filled_again_until_it_is_bound_anew(ort):
    session, x = opened(ort, DOUBLING), X.copy()
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y")
    assert not binding.get_outputs()[0].has_value()
    session.run_with_iobinding(binding)
    held, (copied,) = binding.get_outputs()[0], binding.copy_outputs_to_cpu()
    x += 1
    session.run_with_iobinding(binding)
    assert (held.numpy().tolist(), copied.tolist()) == ([4, 6], [2, 4])
    x += 1
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert (held.numpy().tolist(), binding.get_outputs()[0].numpy().tolist()) == ([4, 6], [6, 8])


def test_a_buffer_may_be_an_input_and_an_output():
    session = opened(
        ours,
        """g (float[3] past) => (float[3] present, float[3] old) <int64[3] order = {2, 0, 1}> {
        present = Gather(past, order)  old = Identity(past) }""",
    )
    state, binding = ours.OrtValue.ortvalue_from_numpy(np.float32([1, 2, 3])), session.io_binding()
    binding.bind_ortvalue_input("past", state)
    binding.bind_ortvalue_output("present", state)
    binding.bind_output("old")
    for expected in ([[3, 1, 2], [1, 2, 3]], [[2, 3, 1], [3, 1, 2]]):
        session.run_with_iobinding(binding)
        assert [array.tolist() for array in binding.copy_outputs_to_cpu()] == expected
    binding.bind_ortvalue_output("old", ours.OrtValue.ortvalue_from_numpy(X.copy()))
    with pytest.raises(ours.InvalidArgument, match=r"holds float32\[2\], and cannot take"):
        session.run_with_iobinding(binding)
    assert state.numpy().tolist() == [2, 3, 1]


def test_copy_tensors():
    source, target = map(ours.OrtValue.ortvalue_from_numpy, (X, np.zeros_like(X)))
    ours.copy_tensors([source], [target])
    assert target.numpy().tolist() == [1, 2]


def test_a_seed_repeats_the_draws_of_later_sessions(ort, monkeypatch):
    monkeypatch.setattr(our_session, "_seed", None)

    def draws(seed):
        ort.set_seed(seed)
        session = opened(
            ort,
            """g (float[2] x) => (float[2] a, float[2] b) {
            a = RandomNormalLike(x)  b = RandomUniformLike(x) }""",
        )
        return np.ravel([session.run(None, {"x": X}) for _ in range(2)]).tolist()

    assert draws(1) == draws(1) != draws(2)
    assert len(set(draws(1))) == 8


def test_an_added_initializer_replaces_the_stored_one(ort):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.float32([5]))
    options.add_initializer("w", value)
    options.add_initializer("of another model", value)
    session = ort.InferenceSession(scaling().SerializeToString(), options)
    assert scaled(session) == [[5, 10, 5, 10], [5, 10, 5]]


@pytest.fixture
def split(tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(scaling(), path, save_as_external_data=True, location="w", size_threshold=0)
    (tmp_path / "w").unlink()
    return path


def test_external_data_may_come_from_memory(ort, split):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.float32([5]))
    options.add_external_initializers(["w"], [value])
    assert scaled(ort.InferenceSession(split, options)) == [[5, 10, 5, 10], [5, 10, 5]]


def test_external_data_may_lie_in_another_folder(ort, split):
    (folder := split.parent / "data").mkdir()
    np.float32([3]).tofile(folder / "w")
    options = ort.SessionOptions()
    options.add_session_config_entry(DATA_FOLDER, str(folder))
    for source in (split, split.read_bytes()):
        assert scaled(ort.InferenceSession(source, options)) == [[3, 6, 3, 6], [3, 6, 3]]


def test_a_denoted_axis_is_fixed(ort):
    model, options = parse(DOUBLING), ort.SessionOptions()
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    options.add_free_dimension_override_by_denotation("data_batch", 2)
    assert not options.has_providers()
    options.add_provider("CPUExecutionProvider", {})
    assert ort.InferenceSession(model.SerializeToString(), options).get_inputs()[0].shape == [2]


@pytest.mark.parametrize(
    ("name", "array", "complaint"),
    [
        ("w", X, r"'w' is float\[1\], and cannot be float\[2\]"),
        ("w", np.ones(1), r"cannot be double\[1\]"),
        ("v", X, "no initializer 'v'"),
    ],
)
def test_an_initializer_must_fit(name, array, complaint):
    options = ours.SessionOptions()
    options.add_external_initializers([name], [ours.OrtValue.ortvalue_from_numpy(array)])
    with pytest.raises(ours.InvalidArgument, match=complaint):
        ours.InferenceSession(scaling().SerializeToString(), options)


@pytest.mark.parametrize(("name", "entry"), [("m.ort", ""), ("m.onnx", "ORT")])
def test_the_ort_format_is_refused(name, entry, tmp_path):
    options = ours.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / name)
    options.add_session_config_entry("session.save_model_format", entry)
    with pytest.raises(ours.NotImplemented, match="in the ORT format"):
        ours.InferenceSession(scaling().SerializeToString(), options)
    assert not list(tmp_path.iterdir())


DEPARTURES = {
    "loop": (
        """Loop(n, , x) <body = b (int64 i, bool c, float[1,1,3] a) => (bool d, float[1,1,3] s) {
        d = Constant<value = bool {0}>()  s = Add(a, a) }>""",
        [8, 16, 24],
        [2, 4, 6],
    ),
    **{
        side: (
            f'ConvTranspose<strides = [3], auto_pad = "{side}">(x, w)',
            [1, 0, 0, 2, 0, 0, 3, 0, 0],
            [1, 0, 0, 2, 0, 0, 3],
        )
        for side in ("SAME_UPPER", "SAME_LOWER")
    },
    "max": ("MaxPool<kernel_shape = [4], strides = [2]>(x)", [], [3]),
    "average": ("AveragePool<kernel_shape = [4], strides = [2]>(x)", [], [2]),
}


@pytest.mark.parametrize("case", DEPARTURES)
def test_where_we_follow_the_specification_and_onnxruntime_does_not(ort, case):
    node, specified, theirs = DEPARTURES[case]
    head = "g (float[1,1,3] x) => (float[1,1,?] y) <int64 n = {3}, float[1,1,1] w = {1}>"
    (y,) = opened(ort, f"{head} {{ y = {node} }}").run(None, {"x": np.float32([[[1, 2, 3]]])})
    assert y.tolist() == [[specified if ort is ours else theirs]]
