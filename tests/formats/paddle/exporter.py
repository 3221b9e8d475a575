"""The process in which Paddle writes models and runs them, unoptimized.

It reads one pickled request at a time and answers with the outputs. Paddle picks its file format
when it is imported and installs signal handlers, so it stays out of the tests' own process.
"""

import os
import pickle
import re
import sys
import traceback

import numpy as np
import paddle
from paddle import inference

from tests.formats.paddle import legacy_functions, legacy_layers, networks
from tests.formats.paddle.definitions import interface, legacy_ops, pir_ops  # noqa: F401

NAMES = {
    **vars(networks),
    "old": legacy_layers,
    "vision": paddle.vision.models,
    "detect": paddle.vision.ops,
    "F": paddle.nn.functional,
    "np": np,
}


def write_program(prefix, inputs, expressions):
    """A static program with the results of `expressions`. Returns how many each has."""
    paddle.enable_static()
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, startup):
        words = re.findall(r"\b\w+\b(?!=\S)", " ".join(expressions))
        feeds = {name: paddle.static.data(name, *inputs[name]) for name in inputs if name in words}
        results = [paddle.utils.flatten(eval(text, NAMES | feeds)) for text in expressions]
        fetches = [paddle.assign(tensor) for group in results for tensor in group]
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(startup)
    # Paddle 3.3 crashes on a gru whose inner results have been clipped from the file.
    options = {"clip_extra": False} if re.search("gru|lstm|tagger", str(expressions)) else {}
    ends = [*feeds.values()], fetches
    paddle.static.save_inference_model(prefix, *ends, executor, program=main, **options)
    paddle.disable_static()
    return [len(group) for group in results]


def make_layer(expression):
    layer = eval(expression, NAMES)
    layer.eval()
    networks.randomize(layer)
    return layer


def run_layer(expression, x):
    return make_layer(expression)(paddle.to_tensor(x)).numpy()


def write_layer(prefix, inputs, expression):
    specs = [paddle.static.InputSpec(*spec, name) for name, spec in inputs.items()]
    paddle.jit.save(make_layer(expression), prefix, input_spec=specs)


def lods(program, feeds):
    return run(program, feeds, lambda handle: handle.lod())


def run(program, feeds, report=lambda handle: handle.copy_to_cpu()):
    params = os.path.splitext(program)[0] + ".pdiparams"
    config = inference.Config(program, params if os.path.exists(params) else "")
    config.disable_glog_info()
    config.disable_onednn()
    config.switch_ir_optim(False)
    predictor, results = inference.create_predictor(config), []
    for feed in feeds:
        for name in predictor.get_input_names():
            predictor.get_input_handle(name).copy_from_cpu(feed[name])
            if f"{name}.lod" in feed:
                predictor.get_input_handle(name).set_lod([feed[f"{name}.lod"].tolist()])
        predictor.run()
        handles = {name: predictor.get_output_handle(name) for name in predictor.get_output_names()}
        results.append({name: report(handle) for name, handle in handles.items()})
    return results


def serve():
    if not paddle.framework.use_pir_api():
        legacy_functions.install()
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):
        function, *arguments = pickle.load(sys.stdin.buffer)
        paddle.seed(0)
        try:
            with paddle.utils.unique_name.guard():
                answer = None, globals()[function](*arguments)
        except Exception:
            paddle.disable_static()
            answer = traceback.format_exc(), None
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve()
