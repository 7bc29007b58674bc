"""Speed, memory and quality, each beside its peers. docs/benchmarks.md has the results."""
