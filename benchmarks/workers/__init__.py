"""The engines that run in a benchmark's child processes.

With --against they run on an earlier build of pdkv. So they use only pdkv's public names, and the
parts of the rig that do the same.
"""

import logging

logging.getLogger("pdkv").addHandler(logging.NullHandler())  # failures are in the results
