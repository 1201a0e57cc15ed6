"""Fine-tune a 4-bit model with LoRA: python finetune_4bit.py [model] [text] [--steps N]

The model may be a GPTQ, AWQ, compressed-tensors or MXFP4 checkpoint. One in 16 bits is rounded to
int4 first. It learns the text by heart, and then continues its first words.
"""

import argparse

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import quack_aot

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("text", nargs="?", default="The best duck in the pond is called Quillfeather.")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--save", help="A folder for the adapter.")
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(args.model)
if hasattr(AutoConfig.from_pretrained(args.model), "quantization_config"):
    model = quack_aot.load_pretrained(args.model, dtype=torch.bfloat16, device_map=device)
else:
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(device)
    quack_aot.quantize(model, "int4", group_size=64)

torch.manual_seed(0)
targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules=targets)).train()
optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=2e-3)
tokens = tokenizer(args.text, return_tensors="pt").input_ids.to(device)
for step in range(args.steps + 1):
    with torch.autocast(device, torch.bfloat16):
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
if args.save:
    model.save_pretrained(args.save)

prompt = tokens[:, :3]
mask, length = torch.ones_like(prompt), tokens.shape[1]
text = model.eval().generate(prompt, attention_mask=mask, max_length=length, do_sample=False)
print(tokenizer.decode(text[0], skip_special_tokens=True))
