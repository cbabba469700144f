"""Times how soon report.html is usable in Chromium: until the first suspect's images show and a key press is recorded.

Each class has one suspect, which gives the largest page: four thumbnails for each suspect. Needs chromium on PATH.
"""

import argparse
import shutil
import time
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import sync_playwright

CLASS_SIZE, IMAGE_SIZE = 4, 112


def write_report(directory: Path, num_suspects: int) -> None:
    import torch

    from fastloss import Suspects
    from fastloss.cli.readers.arrays import ImageArray
    from fastloss.cli.readers.datasets import IdentityDataset
    from fastloss.cli.review.findings import collect_findings
    from fastloss.cli.review.html_report import write_html_report

    # Upsampled noise compresses to about the size of a photograph.
    patterns = np.random.default_rng(0).integers(0, 256, (64, 16, 16, 3), np.uint8)
    pixels = np.stack([np.asarray(Image.fromarray(pattern).resize((IMAGE_SIZE, IMAGE_SIZE))) for pattern in patterns])
    rows = np.arange(num_suspects * CLASS_SIZE)
    dataset = IdentityDataset.from_class_names(ImageArray(pixels[rows % len(pixels)], "images"), rows // CLASS_SIZE)
    labels = torch.arange(num_suspects)
    suspects = Suspects(labels * CLASS_SIZE, labels, labels.roll(-1), torch.ones(num_suspects))
    directory.mkdir(parents=True, exist_ok=True)
    write_html_report(directory / "report.html", collect_findings(dataset, suspects, None), "audit-0", "benchmark")


def time_report(path: Path, num_repeats: int) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        for _ in range(num_repeats):
            page = browser.new_page(offline=True)
            start_time = time.perf_counter()
            page.goto(path.absolute().as_uri(), wait_until="commit")
            page.locator("article:first-child:has(img):not(:has(img:not([src])))").wait_for()
            page.keyboard.press("a")
            page.locator("article[data-action=accept]").wait_for()
            usable_time = time.perf_counter() - start_time
            page.wait_for_load_state()
            loaded_time = time.perf_counter() - start_time
            for _ in range(30):
                page.keyboard.press("a")
            page.get_by_text("31 of").wait_for()
            key_time = (time.perf_counter() - start_time - loaded_time) / 30
            print(
                f"{path.stat().st_size / 1e6:.0f} MB: usable after {usable_time:.2f} s, "
                f"all thumbnails after {loaded_time:.2f} s, {1e3 * key_time:.0f} ms for each decision"
            )
            page.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suspects", type=int, default=5000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("runs/review-page"), help="an existing page is reused")
    args = parser.parse_args()
    directory = args.output / str(args.suspects)
    if not (directory / "report.html").exists():
        write_report(directory, args.suspects)
    time_report(directory / "report.html", args.repeats)


if __name__ == "__main__":
    main()
