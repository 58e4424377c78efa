"""Turns Hugging Face weights into a checkpoint that T5 or BERT can fine-tune."""
