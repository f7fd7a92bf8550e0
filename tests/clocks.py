"""A fake clock for the timing of caches. Both ways cost the same, apart from the order in which they run."""

BIASES = ["speeding up", "slowing down", "inheriting rows"]


class BiasedClock:
    """Stands in for the `time` module. Each call of `run` moves it on."""

    def __init__(self, bias):
        self._bias, self._now, self._ways = bias, 0, []

    def perf_counter(self):
        return self._now

    def run(self, is_cached):
        if self._bias == "inheriting rows":  # the plain way has just read every row that the cached way reads
            self._now += 50 if is_cached and self._ways[-1:] == [False] else 100
        else:
            self._now += 100 + len(self._ways) * (-3 if self._bias == "speeding up" else 3)
        self._ways.append(is_cached)
