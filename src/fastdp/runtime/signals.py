"""Imports nothing more, since a command must catch these before it has loaded anything."""

import signal

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
