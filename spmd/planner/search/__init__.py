"""The search for the cheapest plan under a memory cap, with a lower bound. docs/search.md describes it."""
