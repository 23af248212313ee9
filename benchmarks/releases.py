"""Earlier releases, from the git history."""

import subprocess
import sys
from pathlib import Path

FORMAT_3 = "318c188"


def released_python(commit, folder):
    """The command of a Python whose `roicache` is that commit's, unpacked in `folder`. None without the history."""
    archive = ["git", "-C", Path(__file__).parent.parent, "archive", "--prefix=roicache/", commit]
    if (packed := subprocess.run(archive, capture_output=True)).returncode:
        return None
    Path(folder).mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "x"], input=packed.stdout, cwd=folder, check=True)
    Path(folder, "roicache/__init__.py").touch()  # so that it hides the installed package
    return ("env", f"PYTHONPATH={Path(folder).absolute()}", sys.executable)
