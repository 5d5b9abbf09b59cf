"""From a model's files and the engine's options to a runner that is ready for its first step."""
