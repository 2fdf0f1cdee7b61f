"""Ships a language model with its tokenizer, and streams an answer from the file."""

from transformers import AutoModelForCausalLM, AutoTokenizer

import vitrify

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
vitrify.export_application(model, tokenizer, quantization="int8dq").save("chatbot.vitrify")

# From here on, only NumPy is needed.
for piece in vitrify.load("chatbot.vitrify").stream("How is glass made?", chat=True, max_tokens=40):
    print(piece.text, end="", flush=True)
print()
