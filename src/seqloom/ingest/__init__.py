"""Sources to a store, on this machine or on Ray."""
