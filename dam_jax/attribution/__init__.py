"""`dam attribute` and `dam select`: data attribution and data selection for a file of training rows.

See docs/guides/attribution.md.

- `tables` reads texts, prompts with completions, or chats, and `examples` turns each into tokens.
- `batching` packs them into steps, and `tuning` records the fine-tuning on those.
- `metasmoothness` chooses an `eps_root` under which the run's gradient predicts retraining.
- `scoring` and `selection` are the two commands, and `results` is the folder that the first writes.
"""
