# Qwen3-1.7B on maths with 8 GPUs of 80 GB: four for SGLang, four for Megatron. It has not run on GPUs yet.
# sample.jsonl has 64 generated problems in GSM8K's format. Give your own:
#
#   pip install '.[sglang,megatron]'
#   slime-run launch configs/qwen3-1.7b-8gpu.yaml --run-dir runs/qwen3 data.path=/path/to/train.jsonl
model: Qwen/Qwen3-1.7B
device: cuda
colocate: false
data:
  path: sample.jsonl
  input_key: question
  label_key: answer
  apply_chat_template: true
  max_prompt_len: 1024
reward:
  type: math
rollout:
  num_rollout: 300
  batch_size: 32
  n_samples_per_prompt: 8
  max_response_len: 8192
engine:
  backend: sglang
  count: 4
  weight_sync: collective
trainer:
  backend: megatron
  world_size: 4
  tensor_model_parallel_size: 2
  bf16: true
  recompute: true
  max_tokens_per_gpu: 16384
  lr: 1.0e-6
  adam_beta2: 0.98
  weight_decay: 0.1
  eps_clip_high: 0.28
checkpoint:
  interval: 20
