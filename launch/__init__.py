"""A plan on MPI: the communicator, starting `mpirun`, and ending the job when a rank fails.

Each rank plans for itself, and the same input gives the same plan. Before ranks exchange data they make a consistency
check (`launch/consistency.py`), one small all-reduce of what each has come for and a checksum of its arguments, so that
different plans, calls or data are caught and never matched with each other. Leaving is such a check too: under a
launcher, `import spmd` wraps `sys.exit` and `sys.excepthook` (`launch/exits.py`).

A watchdog thread reads the rank's stack, so a time limit costs a collective nothing. Ranks that fail together agree by
a roll call on who reports. A command that started the ranks holds a socket to each (`launch/lifeline.py`), by which
either side notices the other's death. Failures says what is promised.
"""
