"""Finding a model, building it, and the one layout in which its weights are held, sent and saved."""
