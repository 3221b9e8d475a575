"""Generated graphs: that they are valid and varied, and that the cpu back end gets them right."""

import csv
import itertools
from dataclasses import replace
from pathlib import Path

import onnx
import pytest

from fusewright.backends import OnnxRuntimeBackend
from fusewright.engine.compiler import prepare_graph
from fusewright.scan.generator import PLANTS
from fusewright.scan.survey import Survey
from tests.scan.generated import GRAPHS, replay, trials

INDEX = Path(__file__).parents[3] / "shared" / "cases" / "index.tsv"
ONNX_RUNTIME_LACKS = {
    "large_mean": "its LayerNormalization loses accuracy when the mean is large",
    "integer_product": "its MatMulInteger takes no zero point for each row",
    "casts": "it leaves out a rounding to float16 between two casts",
}
SLOW_TO_FIRE = [
    "attention",
    "no_ops",
    "resizing",
    "spelled_gelu",
    "spelled_hard_swish",
    "spelled_layer_norm",
]
"""The patterns that need the most graphs to fire all their rewrites. They are tried first."""


@pytest.mark.parametrize("pattern", PLANTS)
def test_the_cpu_back_end_agrees_with_the_reference(pattern):
    verdicts = []
    for number, trial in trials(pattern):
        assert not trial.failed, f"{trial.problem}\n{replay(pattern, number)}"
        verdicts.append(trial.verdict)
    assert verdicts.count("ok") >= 0.8 * len(verdicts)


@pytest.mark.parametrize("pattern", [name for name in PLANTS if name not in ONNX_RUNTIME_LACKS])
def test_the_reader_and_the_reference_agree_with_another_engine(pattern):
    """Without this, a fault in the reader would be on both sides of every comparison."""
    pytest.importorskip("onnxruntime")
    exact_int8 = {"session.x64quantprecision": "1"}
    level = "all" if pattern == "integer_conv" else "none"  # Exact sums take an optimization.
    plain = OnnxRuntimeBackend(graph_optimization=level, config=exact_int8)
    verdicts = []
    for number, trial in trials(pattern, plain, graphs=2 * GRAPHS):
        declined = trial.verdict == "unsupported"
        assert declined or not trial.failed, (
            f"graph {number}: {trial.problem}\n{trial.program.graph}"
        )
        verdicts.append(trial.verdict)
    assert verdicts.count("ok") >= len(verdicts) / 2


def test_every_rewrite_has_a_pattern():
    survey = Survey()
    likely = [*itertools.product(range(4), PLANTS), *itertools.product(range(40), SLOW_TO_FIRE)]
    for number, pattern in dict.fromkeys([*likely, *itertools.product(range(40), PLANTS)]):
        program, config = Survey(patterns=[pattern]).case(number)
        skip = ["channels_last"] * (number % 4 == 3)  # Lowering then does its work.
        _, context = prepare_graph(program.graph, config.backend, shapes=config.shapes, skip=skip)
        survey.fired += context.fired
        if not survey.idle_rewrites:
            break
    assert survey.idle_rewrites == [], "Plant a pattern for these in fusewright.scan.generator."


def test_every_known_kind_of_fault_has_a_pattern():
    if not INDEX.exists():
        pytest.skip("../shared/cases is absent")
    with INDEX.open() as file:
        kinds = {row["case"].partition("--")[0] for row in csv.DictReader(file, delimiter="\t")}
    assert kinds == {kind for plant in PLANTS.values() for kind in plant.kinds}


def test_graphs_are_valid_and_varied():
    survey, seen = Survey(), set()
    for number in range(200):
        program, config = survey.case(number)
        onnx.checker.check_model(program.model, full_check=True)
        graph = program.model.graph
        read = {name for node in graph.node for name in node.input}
        seen |= {"inner output" for output in graph.output if output.name in read}
        seen |= {config.backend.target.name, f"{config.threads} threads"}
        for name in program.feeds[0]:
            shapes = [feed[name].shape for feed in program.feeds]
            seen |= {f"rank {len(shapes[0])}"} | {"empty" for shape in shapes[:1] if 0 in shape}
            dynamic = (set(axis) for axis in zip(*shapes, strict=True))
            seen |= {"dynamic 0 and 1" for lengths in dynamic if lengths > {0, 1}}
    wanted = {"inner output", "rank 0", "rank 5", "empty", "dynamic 0 and 1", "3 threads"}
    assert seen >= wanted | {"avx512", "avx2", "sse4", "neon"}


def test_a_seed_and_a_number_fix_a_graph():
    def case(seed, number):
        program, config = Survey(seed=seed).case(number)
        data = [array.tobytes() for feed in program.feeds for array in feed.values()]
        return program.model, data, replace(config, backend=config.backend.target.name)

    assert case(3, 7) == case(3, 7)
    assert case(3, 7) != case(4, 7) != case(3, 8)
