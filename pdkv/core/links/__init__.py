"""Other agents as this device sees them: the table of links, its users, and each link's queue."""
