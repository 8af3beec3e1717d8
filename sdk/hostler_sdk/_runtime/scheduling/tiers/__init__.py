"""The prefix cache's tiers below the KV pool: RAM and disk. They know no engine."""
