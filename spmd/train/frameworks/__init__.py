"""A named strategy in the words of the trainers that people run: Megatron-LM and torchtitan."""
