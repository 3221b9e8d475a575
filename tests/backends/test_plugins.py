"""Another package's back end."""

import numpy as np
import pytest

import fusewright as fw
from fusewright.extend import Builder, Delegate, extent


class Recording(Delegate):
    name = "recording"

    def __init__(self, **options):
        super().__init__(**options)
        self.extents = []

    def refusal(self, node):
        return "it takes no Concat" if node.op.name == "Concat" else None

    def build(self, graph, *, threads, context):
        self.extents += [[extent(size, context) for size in v.shape] for v in graph.inputs]
        return fw.backends.find_backend("reference").prepare(graph, threads=1, context=context)


def doubled():
    b = Builder()
    x = b.input("x", np.float32, ["n"])
    return b.finish(b.Reshape(b.Concat(x, x, axis=0), shape=(x.size, 2)))


@pytest.mark.parametrize(
    ("shapes", "edge", "size"),
    [
        ({"x": fw.Range(min=[2], opt=[3], max=[5])}, (4, 6, 10), (2, 3, 5)),
        (None, (0, 256, None), (0, 128, None)),
    ],
)
def test_ranges_carry_over_to_the_cut_edges(shapes, edge, size):
    backend = Recording()
    engine = fw.compile(doubled(), backend=backend, shapes=shapes)
    assert backend.extents == [[edge], [size, (0, 0, 0)]]
    assert engine.run({"x": [1, 2, 3]})["y"].tolist() == [[1, 2], [3, 1], [2, 3]]


def test_entry_points(tmp_path, monkeypatch):
    (package := tmp_path / "plugin-1.0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    points = f"recording = {__name__}:Recording\nbroken = absent:Thing\nodd = builtins:dict"
    (package / "entry_points.txt").write_text(f"[fusewright.backends]\n{points}")
    monkeypatch.syspath_prepend(tmp_path)
    assert fw.compile(doubled(), backend="recording").graph.op_types() == ["Concat", "engine"]
    for name, message in {"broken": "did not load", "odd": "is no", "x": "recording"}.items():
        with pytest.raises(fw.FusewrightError, match=message):
            fw.compile(doubled(), backend=name)
