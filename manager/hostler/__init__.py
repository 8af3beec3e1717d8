"""The hostler server and command line. All of this package is private."""

import os

# Before anything imports grpc: its fork handlers can crash a child between fork and exec.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
# Its own log lines only repeat, less clearly, errors that hostler reports.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
