"""Small `.pdmodel` programs written without Paddle."""

import struct

import numpy as np

from fusewright.formats.paddle.messages import message

CODES = {"float32": 5, "int8": 21, "int64": 3}
ATTRIBUTES = {int: (0, "int32"), float: (1, "float"), str: (2, "string"), list: (3, "int32s")}


def program(inputs, parameters, ops, outputs, checked=True):
    """`inputs` maps names to shapes, and `ops` holds (type, inputs, outputs, attributes)."""
    stored = message("Program")()
    block = stored.blocks.add(index=0, parent=-1)
    for name, shape in (inputs | {name: array.shape for name, array in parameters.items()}).items():
        variable = block.variables.add(name=name.encode(), persistable=name in parameters)
        variable.checked, variable.type.kind = checked, 7
        variable.type.dense.tensor.dtype = CODES["float32"]
        variable.type.dense.tensor.dims.extend(shape)
    feeds = [("feed", {}, {"Out": name}, {"col": i}) for i, name in enumerate(inputs)]
    fetches = [("fetch", {"X": name}, {}, {"col": i}) for i, name in enumerate(outputs)]
    for kind, reads, writes, attributes in (*feeds[::-1], *ops, *fetches[::-1]):
        op = block.ops.add(type=kind.encode())
        for slots, given in ((op.inputs, reads), (op.outputs, writes)):
            for slot, name in given.items():
                slots.add(name=slot.encode(), variables=[name.encode()])
        for name, value in attributes.items():
            code, field = ATTRIBUTES[type(value)]
            value = value.encode() if isinstance(value, str) else value
            op.attributes.add(name=name.encode(), type=code, **{field: value})
    return stored.SerializeToString()


def records(*arrays, lod=()):
    """A `.pdiparams` file."""
    levels = b"".join(struct.pack(f"<{len(level) + 1}Q", 8 * len(level), *level) for level in lod)
    parts = []
    for array in arrays:
        header = message("Tensor")(dtype=CODES[array.dtype.name], dims=array.shape)
        parts += [struct.pack("<IQ", 0, len(lod)), levels, struct.pack("<Ii", 0, header.ByteSize())]
        parts += [header.SerializeToString(), array.tobytes()]
    return b"".join(parts)


WEIGHT = np.arange(6, dtype=np.float32).reshape(3, 2) - 2
BIAS = np.float32([1, -1])
DENSE_OPS = [
    ("mul", {"X": "x", "Y": "w_2"}, {"Out": "product"}, {}),
    ("elementwise_add", {"X": "product", "Y": "w_10"}, {"Out": "sum"}, {"axis": 1}),
    ("relu", {"X": "sum"}, {"Out": "y"}, {}),
    ("reduce_sum", {"X": "y"}, {"Out": "total"}, {"dim": [0]}),
]
DENSE_PARAMS = records(BIAS, WEIGHT)


def dense(rows=-1):
    """y = relu(x @ WEIGHT + BIAS), and its sum over the rows."""
    return program({"x": (rows, 3)}, {"w_2": WEIGHT, "w_10": BIAS}, DENSE_OPS, ["y", "total"])


def dense_result(x):
    return np.maximum(x @ WEIGHT + BIAS, 0)


def write(folder, model=None, params=DENSE_PARAMS, stem="inference"):
    (folder / f"{stem}.pdmodel").write_bytes(model or dense())
    (folder / f"{stem}.pdiparams").write_bytes(params)
    return folder / f"{stem}.pdmodel", folder / f"{stem}.pdiparams"
