"""Live features: counters and histories that are computed from the log's own earlier rows.

One `LiveState` serves both sides. Training adds the log to it in order of time (`replay.py`), and a server
adds the events that it is sent. Either way, a row's features depend only on the events from before the row's
time less the lag, and not on the order in which those events were added.
"""
