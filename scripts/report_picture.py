"""Draw docs/report.png: the report's page for a sample trace, in few colours."""

import io
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))

from browser import CHROMIUM, NO_CHROMIUM, chromium, visit  # noqa: E402

TRACE = ROOT / "traces/llama3-8b-8k.json.gz"
QUARTER_OF_ITS_PEAK_MIB = "15624"


def main() -> None:
    if CHROMIUM is None:
        sys.exit(NO_CHROMIUM)
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        path = Path(folder, "page.html")
        options = ["--budget-mb", QUARTER_OF_ITS_PEAK_MIB, "-o", str(path)]
        command = [sys.executable, "-m", "ebbtide", "report", str(TRACE), *options]
        subprocess.run(command, check=True)
        with visit(browser, path, width=1200) as page:
            picture = Image.open(io.BytesIO(page.screenshot(full_page=True)))
    picture = picture.quantize(256, Image.Quantize.MAXCOVERAGE)
    picture.save(ROOT / "docs/report.png", optimize=True)


if __name__ == "__main__":
    main()
