"""Continue a text with a pretrained model: python infer.py [model] [prompt] [--tokens N]"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import quack_aot

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("prompt", nargs="?", default="The capital of France is")
parser.add_argument("--tokens", type=int, default=20)
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(device)

print(quack_aot.patch(model))

prompt = tokenizer(args.prompt, return_tensors="pt", return_token_type_ids=False).to(device)
tokens = model.generate(**prompt, max_new_tokens=args.tokens, do_sample=False)
print(tokenizer.decode(tokens[0], skip_special_tokens=True))
