"""One Report value and its views."""
