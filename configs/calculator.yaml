# SmolLM2-135M learns to multiply with a calculator. Two CPU cores are enough. products.jsonl is generated.
#
#   slime-run launch configs/calculator.yaml --run-dir runs/calculator
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: products.jsonl@[8:]
reward:
  path: calculator.py:score
plugin_args:
  max_tool_calls: 2
rollout:
  num_rollout: 8
  max_response_len: 32
  custom_generate_function: calculator.py:generate
  dynamic_sampling_filter: nonzero_std_with_fallback
trainer:
  lr: 1.0e-5
eval:
  sets:
    held_out: products.jsonl@[:8]
  n_samples_per_prompt: 4
