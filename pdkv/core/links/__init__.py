"""Other agents as this one sees them: peers, links, and whether they are well."""
