"""What the recipes need beyond single commands."""
