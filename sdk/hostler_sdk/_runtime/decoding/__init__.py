"""From logits to a token: sampling, constraints and drafts."""
