"""Mixtures of experts that fetch only the experts that the router chose.

The model's own code runs on `Stack`s, which look like the whole parameters. So the experts keep their
numbers, and whatever else their module holds or does is left as it is. A `Supply` answers for them:
from leases, which can read from disk, or from an expert table, which never waits for the device.
"""
