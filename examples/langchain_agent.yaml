# grpo_tools.py on examples/langchain_agent.py, from SmolLM2-135M-Instruct.
lora_rank: 16
learning_rate: 5e-4
warmup_steps: 2
max_steps: 30
batch_size: 4
num_samples_per_prompt: 8
temperature: 0.8
eval_interval: 15
eval_limit: 40
save_interval: 10
test_limit: 300
