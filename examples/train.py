"""Train a small Llama to count, with fp32 weights under bf16 autocast."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import quack_aot

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=64, hidden_size=64, intermediate_size=192, num_hidden_layers=2, num_attention_heads=2
)
model = LlamaForCausalLM(config).to(device)

print(quack_aot.patch(model))

optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for step in range(31):
    starts = torch.randint(config.vocab_size, (8, 1), device=device)
    tokens = (starts + torch.arange(16, device=device)) % config.vocab_size
    with torch.autocast(device, torch.bfloat16):
        loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
