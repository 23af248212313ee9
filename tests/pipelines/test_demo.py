"""The demo."""

from pathlib import Path


def test_the_demo(cli):
    result = cli("demo", "--scenes", 10, "--steps", 1)
    assert result.code == 0 and "largest box" in result.out and "class-pair counts" in result.out
    assert "second star from the left" in result.out and "in new combinations" in result.out
    assert Path("demo/sta/report.html").exists()
    assert "Its lead over the runner-up" in Path("demo/best/report.html").read_text()
