"""Cases that run a module after `patch`, through autograd. Start at `case.py`."""
