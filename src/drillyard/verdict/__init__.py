"""What the episodes prove."""
