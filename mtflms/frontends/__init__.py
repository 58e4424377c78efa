"""The ways in. Each finds a program's step and hands it to the runtime; none plans."""
