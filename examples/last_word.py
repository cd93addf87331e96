"""A task for GRPO: name the last word of a list. From the repository's root:

python examples/last_word.py > last_word.jsonl
canter train grpo last_word.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct --reward examples.last_word:reward \
    --max-new-tokens 10 --temperature 0.7 --prompts-per-batch 4 --frames 768
"""

import json
import random
import re

WORDS = (
    "apple bird boat bread chair cloud coffee dog door fire fish flower forest garden glass gold green horse house "
    "island king lemon light milk moon music night paper piano rain river road salt snow stone table tiger train "
    "water window"
)


def lines(count=1000, seed=0):
    rng = random.Random(seed)
    for _ in range(count):
        words = rng.sample(WORDS.split(), 5)
        messages = [
            {"role": "system", "content": "Answer briefly."},
            {"role": "user", "content": f"What is the last word of: {' '.join(words)}"},
        ]
        yield {"prompt": messages, "words": words}


def reward(prompt, completion, words):
    """1 if the completion names the last word and no other of the list, so that repeating the list earns nothing."""
    named = set(re.findall(r"[a-z]+", completion.lower())) & set(words)
    return float(named == {words[-1]})


if __name__ == "__main__":
    for line in lines():
        print(json.dumps(line))
