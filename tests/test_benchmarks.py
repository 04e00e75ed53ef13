"""The benchmarks' entry point and report. Nothing here is timed."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from benchmarks import report

ROOT = Path(__file__).resolve().parents[1]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it would run the benchmarks")
def test_a_suite_that_the_machine_cannot_run_says_why(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "gpu", "--out", tmp_path / "out.json"]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    assert "need" in json.loads((tmp_path / "out.json").read_text())["gpu"]["skipped"]


def test_the_report_replaces_the_table_and_keeps_losses(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    cases = [
        {
            "group": "decode",
            "bytes": 1000,
            "name": f"1 x 1k, page {page}",
            "us": {"kvjax": 10, "FlashAttention-3": us},
        }
        for page, us in ((16, 5), (64, 40))
    ]
    cases += [{"group": "write", "name": "1 token", "us": {"kvjax": 4, "torch": 1}}]
    results, page = tmp_path / "results.json", tmp_path / "page.md"
    results.write_text(json.dumps({"gpu": {"device": "Card", "versions": {}, "cases": cases}}))
    page.write_text("before\n<!-- gpu table -->\nstale\n<!-- end of gpu table -->\nafter\n")
    monkeypatch.setattr(sys, "argv", ["report", str(results), "--page", str(page)])
    report.main()
    text = page.read_text()
    assert (
        "| Decode 1 x 1k | 10.0 | FlashAttention-3 | 5.0 to 40.0 | 1.41x (0.50 to 4.00) |" in text
    )
    assert "| KV write 1 token | 4.0 | torch | 1.0 | 0.25x |" in text
    assert ("before" in text, "stale" in text, "after" in text) == (True, False, True)
    assert "0.25x" in page.with_suffix(".svg").read_text()
