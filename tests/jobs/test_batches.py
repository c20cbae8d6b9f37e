from hypothesis import given
from hypothesis import strategies as st

from benchrunner.engines.protocol import Facts
from benchrunner.tasks.planning.batches import batches
from benchrunner.tasks.planning.items import Item
from tests.support import manifest, rows, summary


@given(st.lists(st.integers(1, 5000), max_size=90), st.integers(1, 4), st.integers(0, 9000), st.integers(1, 4))
def test_batches_keep_the_order_and_grow_only_within_their_tokens(sizes, size, tokens, replicas):
    items = [Item(number, 0, 0, each, 0, 0, None) for number, each in enumerate(sizes)]
    made = list(batches(items, size, Facts("", batch_tokens=tokens, sequence_tokens=100), replicas))
    assert [item for batch in made for item in batch] == items
    assert all(len(batch) >= size for batch in made[:-1])
    for batch in made:
        assert len(batch) <= size or sum(item.tokens + 100 for item in batch) <= tokens
        assert len(batch) <= max(size, -(-len(items) // (4 * replicas)))


def test_the_time_left_counts_a_whole_batch_as_done(scripted):
    lines = scripted("--batch-size", 40).out.splitlines()
    assert [line for line in lines if "[ 1/40]" in line and "about 0:00 left" in line]


def test_batches_and_reuse_save_tokens_and_change_no_output(cli, tiny_model):
    flags = ("passkey", "--model", tiny_model, "--lengths", "512,1k", "--dtype", "float32", "--threshold", "none")
    cli(*flags, "--out", "fast")
    cli(*flags, "--batch-size", 1, "--no-prefix-reuse", "--out", "plain")
    assert [row["output_ids"] for row in rows("fast")] == [row["output_ids"] for row in rows("plain")] != []
    fast, plain = (summary(name)["tasks"]["passkey"]["tokens"] for name in ("fast", "plain"))
    assert fast["computed"] <= 0.6 * fast["prompt"] and plain["computed"] == plain["prompt"]
    assert [manifest(name)["identity"]["prefix_reuse"] for name in ("fast", "plain")] == [True, False]
