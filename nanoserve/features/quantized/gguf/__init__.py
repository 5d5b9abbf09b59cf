"""llama.cpp's file format, which holds a model's config, tokenizer and weights together."""
