"""From a model's files and the engine's options to a decoder that is ready to run."""
