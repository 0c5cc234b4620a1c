"""The server's overhead: the same question through the library, and through the openai client."""

import io
import statistics
import time

import vabs_fast
from tests.support import scenes
from tests.support.serving import build_user_messages, create_client, run_server

QUESTION = "What colour is the van? (A) red (B) white"
SEARCH = {"mode": "search", "targets": ["van"], "depth": 1}  # A short search maximizes the overhead.
ROUNDS = 3  # The first only warms up.


def test_server_overhead_is_under_three_percent():
    """The machine drifts by more than the difference, so each call is split into `ask` and all the rest.

    The times are CPU time of the whole process, which holds the client too. Set OMP_NUM_THREADS=1.
    """
    scenes.photo(2250, 1500).save(file := io.BytesIO(), "JPEG", quality=92)
    reasoner, ask_times, library_times, server_times = vabs_fast.load(), [], [], []
    ask = reasoner.ask

    def measure_call(times, call, *arguments, **keywords):
        start_time = time.process_time()
        outcome = call(*arguments, **keywords)
        times.append(time.process_time() - start_time)
        return outcome

    reasoner.ask = lambda *arguments, **keywords: measure_call(ask_times, ask, *arguments, **keywords)
    with run_server(reasoner) as url:
        create = create_client(url).chat.completions.create
        for _ in range(ROUNDS):
            reasoner.clear_cache()
            result = measure_call(library_times, ask, file.getvalue(), QUESTION, **SEARCH)
            reasoner.clear_cache()
            reply = measure_call(
                server_times,
                create,
                model="vabs",
                messages=build_user_messages(file.getvalue(), QUESTION),
                extra_body={"vabs": SEARCH},
            )
            assert (reply.choices[0].message.content, reply.vabs["stats"]["views"]) == (
                result.letter,
                result.stats.views,
            )
    overheads = [total - inner for total, inner in zip(server_times, ask_times, strict=True)]
    library_time, server_time, overhead = (
        statistics.median(times[1:]) for times in (library_times, server_times, overheads)
    )
    print(
        f"\nCPU time: library {library_time:.2f} s, server {server_time:.2f} s "
        f"({server_time / library_time - 1:+.1%}). "
        f"Outside ask, with decoding and the client: {overhead * 1e3:.0f} ms ({overhead / library_time:.1%})"
    )
    assert overhead < 0.03 * library_time
