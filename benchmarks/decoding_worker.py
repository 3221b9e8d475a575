"""One engine in a process of its own, for `benchmarks.decoding`.

A peer may run in another environment, so this imports only NumPy and that engine. Requests and
answers are lines of JSON on standard input and output. The first request says what to open. Each
later one is a prompt, which is answered with the tokens and the seconds that each of them took.
"""

import json
import os
import sys
import time
from itertools import islice
from pathlib import Path

import numpy as np


def generator(model, threads, **_):
    import fusewright as fw

    opened = fw.Generator(model, threads=threads)
    return lambda ids: opened.tokens(ids, max_tokens=1 << 20, stop=())


def genai(model, threads, count, **_):
    import onnxruntime_genai as og

    config = og.Config(str(Path(model).parent))
    options = {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": options}}))
    opened = og.Model(config)

    def prepared(ids):
        params = og.GeneratorParams(opened)
        length = len(ids) + count + 1
        params.set_search_options(do_sample=False, max_length=length, min_length=length)
        return og.Generator(opened, params)

    def tokens(state, ids):
        state.append_tokens(np.array(ids, np.int32))
        while True:
            state.generate_next_token()
            yield int(state.get_next_tokens()[0])

    return lambda ids: tokens(prepared(ids), ids)


def llama_cpp(model, threads, **_):
    from llama_cpp import Llama

    opened = Llama(model, n_ctx=2048, n_threads=threads, n_threads_batch=threads, verbose=False)
    return lambda ids: opened.generate(ids, top_k=1, temp=0)


def _runtime(engine, threads):
    """ONNX Runtime, or Fusewright in its place, and options for its sessions."""
    if engine == "fusewright":
        from fusewright.compat.onnxruntime import install

        install()
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime, options


def plain(model, threads, engine, caches, positions, **_):
    """The caches come out of each run, and go into the next."""
    if engine == "fusewright":
        import fusewright as fw

        run = fw.compile(model, threads=threads).run
    else:
        onnxruntime, options = _runtime(engine, threads)
        session = onnxruntime.InferenceSession(model, options)
        names = [output.name for output in session.get_outputs()]

        def run(feed):
            return dict(zip(names, session.run(None, feed), strict=True))

    def tokens(ids):
        feed, total = {name: np.zeros(shape, dtype) for name, shape, dtype in caches.values()}, 0
        while True:
            total += len(ids)
            feed |= {"input_ids": np.array([ids]), "attention_mask": np.ones((1, total), np.int64)}
            if positions:
                feed["position_ids"] = np.arange(total - len(ids), total)[None]
            outputs = run(feed)
            feed = {name: outputs[output] for output, (name, *_) in caches.items()}
            ids = [int(outputs["logits"][0, -1].argmax())]
            yield ids[0]

    return tokens


def whisper(model, threads, engine, audio, count, **_):
    """A whole transcript takes the place of a token. Without a recording, it is one of noise."""
    _, options = _runtime(engine, threads)
    import torch
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq

    torch.set_num_threads(1)
    opened = ORTModelForSpeechSeq2Seq.from_pretrained(
        model, session_options=options, use_merged=True
    )
    features, lengths = torch.from_numpy(np.load(audio)), {}
    if count:
        lengths = {"min_new_tokens": count, "max_new_tokens": count}

    def tokens(ids):
        yield opened.generate(features, language="en", **lengths)[0].tolist()

    return tokens


def resident():
    status = Path("/proc/self/statm")
    if not status.exists():
        return float("nan")
    return int(status.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def serve(requests, answers):
    job = json.loads(requests.readline())
    start = {way.__name__: way for way in (generator, genai, llama_cpp, plain, whisper)}
    tokens = start[job["way"]](**job)
    print("{}", file=answers, flush=True)
    for line in requests:
        running, made, seconds = tokens(json.loads(line)), [], []
        began = time.perf_counter()
        for token in islice(running, job["count"] + 1):
            made.append(token)
            seconds.append(time.perf_counter() - began)
            began = time.perf_counter()
        answer = {"tokens": made, "seconds": seconds, "resident": resident()}
        del running
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Nothing that a library prints may enter the pipe.
    serve(sys.stdin, pipe)
