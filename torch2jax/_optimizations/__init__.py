"""Speed that can be switched off."""
