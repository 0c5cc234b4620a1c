"""Reads a whole benchmark."""

from vabs_fast.evaluate.readers import open_benchmark


def read(benchmark, path, **options):
    return list(open_benchmark(benchmark, str(path), **options)())
