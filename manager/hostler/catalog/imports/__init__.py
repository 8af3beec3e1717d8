"""Takes over the models that other programs have on this machine, where they lie."""
