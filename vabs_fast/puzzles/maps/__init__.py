"""Routes across a frozen lake, a road map or a maze."""
