"""RapidOCR, unmodified, on Fusewright.

pip install rapidocr-onnxruntime==1.4.4
python examples/rapidocr_page.py [IMAGE]             read an image, or else a rendered page
python examples/rapidocr_page.py [IMAGE] --compare   also on ONNX Runtime: same text? how fast?
"""

import argparse
import multiprocessing
import statistics
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from PIL import Image, ImageDraw, ImageFont

PAGE = """\
Harbour Street Hardware
Invoice 20418, issued on 17 March
12 brass hinges at 4.20 each
3 tins of marine varnish at 18.50 each
40 metres of braided rope at 1.15 a metre
1 bench vice, second hand, 65.00
The total comes to 216.90
Payment is due within thirty days
Goods remain ours until they are paid for
Thank you for your custom"""


def rendered_page() -> Image.Image:
    page = Image.new("RGB", (960, 736), "white")
    font = ImageFont.load_default(32)
    ImageDraw.Draw(page).multiline_text((48, 40), PAGE, "black", font, spacing=36)
    return page


def read(image: str | None, on_fusewright: bool, runs: int) -> tuple[list[str], dict[str, float]]:
    """The lines of text, and the median seconds that a page spends in each model."""
    if on_fusewright:
        from fusewright.compat.onnxruntime import install

        install()  # This is the whole change. It has to come before the library is imported.

    from rapidocr_onnxruntime import RapidOCR

    ocr, spent = RapidOCR(), Counter()
    models = {"det": ocr.text_det.infer, "cls": ocr.text_cls.infer, "rec": ocr.text_rec.session}
    for name, model in models.items():
        model.session.run = _clocked(model.session.run, spent, name)
    pixels, pages = image or np.array(rendered_page()), []
    for _ in range(runs):
        spent.clear()
        boxes, _ = ocr(pixels)
        pages.append(spent.copy())
    times = {name: statistics.median(page[name] for page in pages) for name in models}
    return [text for _, text, _ in boxes or ()], times


def _clocked(run, spent: Counter, name: str):
    def clocked(*arguments):
        began = time.perf_counter()
        outputs = run(*arguments)
        spent[name] += time.perf_counter() - began
        return outputs

    return clocked


def compare(image: str | None, runs: int) -> bool:
    texts = []
    for title, on_fusewright in (("Fusewright", True), ("ONNX Runtime", False)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            lines, times = process.submit(read, image, on_fusewright, runs).result()
        texts.append(lines)
        figures = {**times, "total": sum(times.values())}.items()
        print(f"{title:13}", *(f"{name} {1e3 * seconds:6.1f} ms " for name, seconds in figures))
    same = texts[0] == texts[1]
    print(f"Both read the same {len(texts[0])} lines." if same else f"The texts differ: {texts}")
    return same


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Read a page with RapidOCR on Fusewright.")
    parser.add_argument("image", nargs="?")
    parser.add_argument("--compare", action="store_true", help="also run on ONNX Runtime")
    parser.add_argument("--runs", type=int, default=9, help="how often --compare reads the page")
    options = parser.parse_args()
    if options.compare:
        raise SystemExit(0 if compare(options.image, options.runs) else 1)
    print(*read(options.image, on_fusewright=True, runs=1)[0], sep="\n")
