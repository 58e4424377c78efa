"""From a captured step to a checked plan, or to the refusal when there is none."""
