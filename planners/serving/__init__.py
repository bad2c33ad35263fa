"""The search for the cheapest deployment that meets latency targets."""
