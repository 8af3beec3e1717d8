"""From a conversation, through its template, to token ids."""
