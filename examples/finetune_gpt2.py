"""Teach distilgpt2's last block the multiplication table, for a few steps. The callback is all that is Fleet's.

fleet run --workers 2 --max-failures 3 --preload transformers.Trainer finetune_gpt2.py
"""

import tempfile

import transformers

from fleet.train.huggingface.transformers import FleetTrainReportCallback

NAME = "distilbert/distilgpt2"

tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
model = transformers.AutoModelForCausalLM.from_pretrained(NAME).requires_grad_(False)
model.transformer.h[-1].requires_grad_(True)
rows = [tokenizer(f"{a} times {b} is {a * b}.") for a in range(2, 10) for b in range(2, 10)]

output = tempfile.TemporaryDirectory()  # Fleet keeps the checkpoints.
arguments = transformers.TrainingArguments(
    output.name,
    max_steps=6,
    per_device_train_batch_size=4,
    learning_rate=5e-4,
    logging_steps=1,
    eval_strategy="steps",
    eval_steps=3,
    save_steps=3,
    save_total_limit=1,
)
trainer = transformers.Trainer(
    model,
    arguments,
    data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=[row for number, row in enumerate(rows) if number % 9],
    eval_dataset=rows[::9],
    callbacks=[FleetTrainReportCallback()],
)
trainer.train()
