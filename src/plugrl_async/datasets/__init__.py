"""The two dataset formats: their writers and readers. docs/datasets.md has their layout."""
