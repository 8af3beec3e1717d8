"""What the supervisor uses too: errors and their statuses, chunks, and the process protocol."""
