"""The stages that work on a copy of the step: capture, optimize, passes, read, apply and check."""
