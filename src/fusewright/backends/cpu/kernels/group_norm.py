"""The statistics of group and instance norm, in one pass over channels-last images.

Each task sums a part of an image for every channel, and the last to finish joins the parts. The
sums have 64 bits and are taken about the image's first pixel, so a large mean costs no accuracy.
"""

from __future__ import annotations

from collections.abc import Callable

from fusewright.backends.cpu.codegen import vector_math
from fusewright.backends.cpu.codegen.memory import Pointer
from fusewright.backends.cpu.codegen.vector import F32, F64, Vec, fma
from fusewright.backends.cpu.kernels.elements import element
from fusewright.backends.cpu.kernels.kernel import Kernel, Span
from fusewright.backends.cpu.kernels.record import kernel
from fusewright.ir import dims
from fusewright.ir.dims import Size
from fusewright.ir.expr import unflatten

TASK_ELEMENTS, MOST_TASKS = 16384, 32
RUN = 16
"""A vector of channels goes over so many pixels at a time, so memory is read nearly in order."""


class _Groups:
    def __init__(self, k: Kernel) -> None:
        self.k, self.x = k, k.anchor.inputs[0]
        self.images, *self.sides, self.channels = self.x.shape
        self.pixels = dims.prod(self.sides)
        most = dims.minimum(dims.ceildiv(MOST_TASKS, dims.maximum(self.images, 1)), self.pixels)
        self.parts = dims.minimum(dims.ceildiv(self.pixels * self.channels, TASK_ELEMENTS), most)
        self.pitch = dims.round_up(self.channels, k.target.lanes)
        self.shared = k.shared(F64, self.images * self.parts * 2 * self.pitch)

    def sums(self, image: Size, part: Size, span: Span) -> tuple[Pointer, Pointer]:
        """Where a part's sums and its sums of squares are."""
        start = self.shared + ((image * self.parts + part) * 2 * self.pitch + span.start)
        return start, start + self.pitch

    def read(self, image: Size, pixel: Size, span: Span) -> Vec:
        at = (image, *unflatten(pixel, self.sides), span.position)
        return element(self.k, self.x, at, span).to(F64)

    def run(self) -> None:
        k = self.k
        image, part = k.task(self.images, self.parts)
        self.measure(image, part)
        with k.last_to_arrive(k.tasks), k.loop(self.images) as image:
            self.join_parts(image)
            self.join_channels(image)

    def measure(self, image: Size, part: Size) -> None:
        k = self.k
        first, count = k.share(self.pixels, self.parts, part)
        for span in k.spans(self.channels):
            for place in self.sums(image, part, span):
                place.store(k.constant(0, F64, span.lanes))
        with k.loop(dims.ceildiv(count, RUN), step=RUN) as start:
            for span in k.spans(self.channels):
                places, origin = self.sums(image, part, span), self.read(image, 0, span)
                plain, squares = (k.variable(place.load(span.lanes)) for place in places)
                with k.loop(dims.minimum(RUN, count - start), start=first + start) as pixel:
                    centered = self.read(image, pixel, span) - origin
                    plain.set(plain.get() + centered)
                    squares.set(fma(centered, centered, squares.get()))
                for place, total in zip(places, (plain, squares), strict=True):
                    place.store(total.get())

    def join_parts(self, image: Size) -> None:
        """Leave each channel's mean and variance in the place of its first part."""
        k = self.k
        for span in k.spans(self.channels):
            totals = [k.variable(k.constant(0, F64, span.lanes)) for _ in range(2)]
            with k.loop(self.parts) as part:
                for total, place in zip(totals, self.sums(image, part, span), strict=True):
                    total.set(total.get() + place.load(span.lanes))
            offset, power = (total.get() / k.index(self.pixels).to(F64) for total in totals)
            mean, variance = self.sums(image, 0, span)
            mean.store(self.read(image, 0, span) + offset)
            variance.store(abs(power - offset * offset))

    def join_channels(self, image: Size) -> None:
        k, attrs = self.k, self.k.anchor.attrs
        each = self.channels // attrs["groups"]
        with k.loop(attrs["groups"]) as group:
            means, variances = self.sums(image, 0, k.span(group * each, 1))

            def average(term: Callable[[Size], Vec]) -> Vec:
                total = k.variable(k.constant(0, F64))
                with k.loop(each) as i:
                    total.set(total.get() + term(i))
                return total.get() / k.index(each).to(F64)

            def spread(i: Size) -> Vec:
                apart = (means + i).load() - mean
                return fma(apart, apart, (variances + i).load())

            mean = average(lambda i: (means + i).load())
            inverse = 1 / vector_math.sqrt(average(spread) + attrs["epsilon"])
            factors = mean, mean - mean.to(F32).to(F64), inverse
            with k.loop(each, start=group * each) as channel:
                for row, factor in enumerate(factors):
                    k.at(k.results[0], row, image, channel).store(factor.to(F32))


@kernel("group_factors", dtypes=("float32",), finishes=False, half_result=False)
def group_factors(k: Kernel) -> None:
    _Groups(k).run()
