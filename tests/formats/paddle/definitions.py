"""What the installed Paddle declares of its ops and its interface. Only `exporter` imports this."""

import inspect
import re
from pathlib import Path

import paddle
from paddle.base import core, framework


def legacy_ops():
    """The input slots and the attributes of each `.pdmodel` op, with oneDNN's and cuDNN's."""
    return {
        op.type: (
            [slot.name for slot in op.inputs],
            [*(attribute.name for attribute in op.attrs), *core.get_op_extra_attrs(op.type)],
        )
        for op in framework.get_all_op_protos()
    }


def pir_ops():
    """The operands and the attributes of each PIR op. Only Paddle's headers list them."""
    folder = Path(paddle.sysconfig.get_include()) / "paddle/fluid/pir/dialect/operator/ir"
    found = {}
    for header in ("pd_op.h", "manual_op.h"):
        for text in (folder / header).read_text().split("\nclass "):
            if name := re.search(r'return "pd_op\.(\w+)"', text):
                operands = re.findall(r"pir::Value (\w+)\(\) \{ return operand_source", text)
                found[name[1]] = operands, _attributes(text)
    return found


def interface():
    """Each public name of `paddle.inference` and of its classes, with what `_facts` says of it."""
    inference = paddle.inference
    owners = {name: item for name, item in _public(inference).items() if not inspect.ismodule(item)}
    found = {(name,): {} for name in owners}
    owners["PassBuilder"] = type(inference.Config().pass_builder())
    for owner, cls in owners.items():
        for name, member in _public(cls).items() if inspect.isclass(cls) else ():
            found[owner, name] = _facts(cls, member)
    return found


def _public(owner):
    return {name: getattr(owner, name) for name in dir(owner) if not name.startswith("_")}


def _facts(cls, member):
    """A constant's number, a method's keywords, and what a getter says of a new Config."""
    if isinstance(getattr(member, "value", None), int):
        return {"value": member.value}
    signature = re.match(r"\w+\(self: [^,)]*(.*)\) -> (\w+)", member.__doc__ or "")
    if not signature or isinstance(member, property):
        return {}
    if cls is paddle.inference.Config and not signature[1] and signature[2] in ("bool", "int"):
        return {"default": member(cls())}
    return {"parameters": re.findall(r", (\w+): ", signature[1])}


def _attributes(text):
    """Of an op's builders, the one with the most operands takes just the stored attributes."""
    builders = [b for b in re.findall(r"void Build\((.*?)\);", text, re.S) if "Map" not in b]
    builder = max(builders, key=lambda b: b.count("pir::Value"), default="")
    parameters = re.sub(r"//.*|\{.*?\}", "", builder).split(",")[2:]
    declared = [p.partition("=")[0] for p in parameters if not re.search("pir::(Value|Type)", p)]
    return [re.findall(r"\w+", p)[-1] for p in declared]
