"""The reader's side: its running pulls, and its holds on the offers of requests that wait."""
