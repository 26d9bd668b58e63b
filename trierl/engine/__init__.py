"""The fast path: sampling and log-probs on a stock transformers model. See docs/engine.md."""
