"""What needs a real GPU: timing plans, choosing among them, and checking them against torch."""
