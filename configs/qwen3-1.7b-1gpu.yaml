# Qwen3-1.7B on maths with one GPU of 80 GB, which SGLang and the trainer have by turns. It has not run on a GPU yet.
# sample.jsonl has 64 generated problems in GSM8K's format. Give your own:
#
#   pip install '.[sglang]'
#   slime-run launch configs/qwen3-1.7b-1gpu.yaml --run-dir runs/qwen3 data.path=/path/to/train.jsonl
model: Qwen/Qwen3-1.7B
device: cuda
colocate: true
data:
  path: sample.jsonl
  input_key: question
  label_key: answer
  apply_chat_template: true
  max_prompt_len: 1024
reward:
  type: math
rollout:
  num_rollout: 100
  batch_size: 16
  n_samples_per_prompt: 8
  max_response_len: 4096
engine:
  backend: sglang
trainer:
  bf16: true
  recompute: true
  max_tokens_per_gpu: 8192
  lr: 1.0e-6
  eps_clip_high: 0.28
