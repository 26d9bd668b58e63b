# GRPO for the gpt-micro that `sft_train.py --task countdown` trains. Any flag can be a key.
max_steps: 800
batch_size: 32
learning_rate: 2e-4
lr_schedule: cosine
warmup_steps: 10
max_new_tokens: 32
token_budget: 4096
max_staleness: 2
