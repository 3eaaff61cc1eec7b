# SmolLM2-135M on GSM8K (Cobbe et al., 2021), small enough for a laptop's CPU.
# sample.jsonl has 64 generated problems in its format. GSM8K is train.jsonl in github.com/openai/grade-school-math.
#
#   slime-run launch configs/gsm8k.yaml --run-dir runs/gsm8k data.path=/path/to/train.jsonl
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: sample.jsonl
  input_key: question
  label_key: answer
  apply_chat_template: true
reward:
  type: math
rollout:
  num_rollout: 20
  batch_size: 4
  n_samples_per_prompt: 8
  max_response_len: 128
trainer:
  lr: 5.0e-6
  lr_warmup_iters: 2
