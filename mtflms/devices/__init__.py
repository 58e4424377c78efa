"""Cards, hosts and links: what they have, and how fast they are."""
