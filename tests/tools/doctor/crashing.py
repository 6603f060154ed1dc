"""The simulator, except that a link takes its process down."""

import resource
import signal
import threading

from pdkv.sim import *  # noqa: F403
from pdkv.sim import LLMDataDist


def _link_clusters(*_):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.pthread_kill(threading.get_ident(), signal.SIGSEGV)


LLMDataDist.link_clusters = _link_clusters
