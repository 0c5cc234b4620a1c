from hypothesis import given
from hypothesis import strategies as st

from vabs_fast.engine.prefix_cache import PrefixCache

PROMPTS = st.lists(st.integers(1, 4), min_size=1, max_size=5)  # A key is as many tokens long as its value.


def list_nodes(cache):
    nodes = [cache.root]
    for node in nodes:
        nodes += node.children.values()
    return nodes


@given(st.lists(PROMPTS | st.integers(0, 3) | st.just("clear"), max_size=60))
def test_no_slot_is_lost_or_shared_and_no_pinned_prefix_is_evicted(actions):
    cache, written, pinned = PrefixCache(24), {}, []
    for action in actions:
        if action == "clear":
            cache.clear()
            assert cache.free_count == 24 - cache.pinned_count
        elif isinstance(action, int):
            if action < len(pinned):
                cache.unpin(pinned.pop(action)[1])
        elif (path := cache.pin(cache.root, action, action)) is None:
            prefixes = {tuple(p[:n]) for p in [action, *(p for p, _ in pinned)] for n in range(1, len(p) + 1)}
            assert sum(prefix[-1] for prefix in prefixes) > 24
        else:
            for end, node in enumerate(path, 1):
                if not cache.is_filled[node.slots].any():
                    written.update(dict.fromkeys(node.slots.tolist(), action[:end]))
                    cache.is_filled[node.slots] = True
            pinned.append((action, path))

        nodes = list_nodes(cache)
        for prompt, path in pinned:
            for end, node in enumerate(path, 1):
                assert node in nodes
                assert [written[slot] for slot in node.slots] == [prompt[:end]] * prompt[end - 1]
        assert cache.pinned_count == sum(
            len(node.slots) for node in {node for _, path in pinned for node in path}
        )
        allocated_slots = [slot for node in nodes for slot in node.slots.tolist()]
        assert sorted(allocated_slots + cache._free_slots[: cache.free_count].tolist()) == list(range(24))


def test_least_recently_used_prefix_is_evicted_first():
    cache = PrefixCache(6)
    for prompt in ("ab", "cd", "ef", "ab", "gh"):
        cache.unpin(cache.pin(cache.root, prompt, [1, 1]))
    assert sorted(node.key for node in list_nodes(cache)[1:]) == list("abefgh")
