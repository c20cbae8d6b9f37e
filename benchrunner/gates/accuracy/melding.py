"""A bound on the change in a paired right-or-wrong score (Fay and Lumbard, Statistics in Medicine, 2021).

The change is the share of pairs that flip, times how one-sided the flips are. Each has an exact binomial bound at every
level; melding draws the two levels at random and takes a quantile of the product. It agrees with McNemar's exact test.
"""

NODES = 512


def most_lost(lost: float, gained: float, n: float, alpha: float) -> float:
    """An upper bound on the chance that an example is lost, less the chance that one is gained."""
    import numpy as np
    from scipy.special import betainc, betaincinv

    flips = lost + gained
    if lost >= n:
        return 1.0
    # Each slice of the levels counts at its upper end, which errs towards a wider bound.
    lean = 2 * betaincinv(lost + 1, gained, np.arange(1, NODES + 1) / NODES) - 1 if gained else np.ones(1)
    up, down = lean[lean >= 0], lean[lean < 0]

    def below(claim: float) -> float:
        with np.errstate(divide="ignore", invalid="ignore"):
            shares = np.nan_to_num(claim / up, nan=1)
        chance = (betainc(flips + 1, n - flips, shares.clip(0, 1)) if flips < n else shares >= 1).sum()
        return (chance + (1 - betainc(flips, n - flips + 1, (claim / down).clip(0, 1))).sum()) / len(lean)

    low, high = -1.0, 1.0
    for _ in range(24):
        claim = (low + high) / 2
        low, high = (low, claim) if below(claim) >= 1 - alpha else (claim, high)
    return high
