"""A card as the host sees it: finding it, its memory, and the commands that it runs."""
