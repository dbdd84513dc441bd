"""Works out what a call used, and what that costs.

`pricing.py` decides which price applies to a model's calls. Unless the user has given one, that is
a published price: `prices.py` looks it up in the genai-prices package, `tiers.py` adjusts it for
the service tier and the region, and `rates.py` applies it to a call's counts.

The other modules read the parts of a provider's usage object that several wire protocols share.
Each protocol's own `usage.py` calls them.
"""
