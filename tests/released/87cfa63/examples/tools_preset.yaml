# grpo_tools.py on its bundled task, from a gpt-nano that has had SFT.
max_steps: 650
batch_size: 16
num_samples_per_prompt: 4
learning_rate: 7e-4
warmup_steps: 20
adam_beta2: 0.99
temperature: 0.25  # so small a model is unsure of every token, and an episode has about 50
max_new_tokens: 14
max_turns: 5
eval_interval: 50
save_interval: 200
