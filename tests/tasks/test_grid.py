from hypothesis import given
from hypothesis import strategies as st

from benchrunner.settings.run import even_depths
from benchrunner.tasks.grid import Grid


def cells(lengths, depths, samples):
    grid = Grid(lengths, depths)
    return [grid.cell(number) for number in range(samples * grid.size)]


@given(st.sets(st.integers(256, 9999), min_size=1, max_size=4), st.integers(1, 20), st.integers(1, 3))
def test_every_cell_comes_once_and_more_samples_only_add(lengths, steps, samples):
    grid = cells(lengths, even_depths(steps), samples)
    assert len(set(grid)) == len(grid) == len(lengths) * steps * samples
    assert cells(lengths, even_depths(steps), samples + 1)[: len(grid)] == grid


@given(st.integers(1, 4), st.integers(5, 40), st.integers(3, 30))
def test_a_leading_slice_spreads_over_the_depths(lengths, steps, size):
    depths = [cell.depth for cell in cells(range(1000, 1000 + lengths), even_depths(steps), 2)[:size]]
    assert min(depths) == 0 and max(depths) == 100 and any(33 < depth < 67 for depth in depths)
