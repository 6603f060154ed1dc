"""What agents tell each other: messages, tickets and names, and the sockets and keys for them."""
