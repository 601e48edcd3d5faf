"""One folder per operator. docs/architecture.md describes the files that each one has."""
