"""Makes a Hugging Face Accelerate loop elastic."""
