# @package _global_
# A single prompt. Sweep over all with -m prompts.only=0,1,2.
baseline: single_prompt
prompts: {only: 0}
schedule: {rounds: 0}
