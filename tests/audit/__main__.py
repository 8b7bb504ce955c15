"""Audits the operators named as arguments, and prints each one's faults as JSON."""

import contextlib
import json
import sys
import warnings

import torch

from . import op_info, own_samples
from .rerun import Auditor

DTYPES = (torch.float32, torch.bfloat16)


def audit(names):
    auditor = Auditor(names)
    for dtype in DTYPES:
        # Samples are made outside the mode, which would audit their factories too.
        for call in op_info.calls(names, dtype):
            # Not every sample suits every layout, or the in-place variant.
            with auditor, contextlib.suppress(RuntimeError):
                call()
        with auditor:
            for program in own_samples.PROGRAMS:
                program(dtype)
    for name in names:
        if not auditor.dtypes[name]:
            auditor.faults[name].add("it got no sample")
    return {name: sorted(faults) for name, faults in auditor.faults.items() if faults}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print(json.dumps(audit(sys.argv[1:])))
