"""Testing passes and back ends on random programs, against the reference."""

from fusewright.scan.harness import ScanFailure, run
from fusewright.scan.program import Config, Program, ProgramBuilder
from fusewright.scan.statistics import Gap, Statistics

__all__ = ["Config", "Gap", "Program", "ProgramBuilder", "ScanFailure", "Statistics", "run"]
