"""Runs torch's own test catalogues through the bridge. `docs/conformance.md` has the method."""
