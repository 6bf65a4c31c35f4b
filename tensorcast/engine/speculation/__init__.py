"""Speculative decoding: a drafter guesses each request's next tokens, and one step of the model verifies them all."""
