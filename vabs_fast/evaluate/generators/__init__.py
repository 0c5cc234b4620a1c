"""Seeded benchmarks. Each item depends only on its split, seed and number."""
