import json
import subprocess
import sys
from pathlib import Path

import ukernel as uk

test_implementations = uk.testing.tests_for(backend="opencv")


def test_both_implementations_show_in_a_watch():
    program = Path(__file__).parents[1] / "program.py"
    command = [sys.executable, "-m", "ukernel", "watch", "--json", program]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    calls = json.loads(done.stderr)["calls"]
    ours = {call["row"]: call["count"] for call in calls if call["backend"] == "opencv"}
    assert ours == {"opencv_dilate": 10, "opencv_patch_nans": 10}


def test_neither_library_is_imported_until_it_is_needed():
    program = "import sys, ukernel as uk; uk.exp([1.0]); print({'cv2', 'tidy'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
