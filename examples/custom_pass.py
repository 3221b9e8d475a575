"""A pass of your own, and its scan: x / (1 + |x|) becomes Softsign.

Run it with `python examples/custom_pass.py`, or with pytest.
"""

from hypothesis import strategies as st

import fusewright as fw
from fusewright.extend import Builder, Value, op, require, rewrite_pass, rule


@rule(op("Div", "x", op("Add", 1, op("Abs", "x"))))
def spelled_out(b: Builder, x: Value) -> Value:
    require(x.dtype.kind == "f", "the data are integers")
    return b.Softsign(x)


SOFTSIGN = rewrite_pass("softsign", [spelled_out], written_for="Abs Add Div Softsign")


@st.composite
def programs(draw: st.DrawFn) -> fw.scan.Program:
    """The pattern, or a near miss: another constant, or an inner value that is an output."""
    b = fw.scan.ProgramBuilder()
    x = b.data(["batch", *draw(st.lists(st.integers(1, 9), max_size=2))], low=-5, high=5)
    one, exposed = draw(st.sampled_from([1, 1, 2])), draw(st.sampled_from([False, False, True]))
    divisor = b.Add(*draw(st.permutations([b.Abs(x), one])))
    y = b.Div(x, divisor)
    ops = ["Softsign"] if one == 1 and not exposed else ["Abs", "Add", "Div"]
    return b.program([y, divisor] if exposed else y, [{"batch": 3}, {"batch": 0}], ops=ops)


def test_softsign() -> None:
    statistics = fw.scan.run(
        programs(),
        lambda program: fw.scan.Config(passes=[SOFTSIGN], ops=program.facts["ops"]),
        under_test=SOFTSIGN,
        examples=25,
    )
    print(statistics)
    assert SOFTSIGN.outdated_ops() == []


if __name__ == "__main__":
    test_softsign()
