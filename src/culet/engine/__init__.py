"""The loop that plans, launches and collects steps, and the process it runs in."""
