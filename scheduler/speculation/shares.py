"""Keeps one member's copying from slowing the rest of its batch.

A cycle that looks for drafts takes longer for every member, whoever it writes the extra tokens for. So each has a
lead: how many plain steps it is ahead of where it would be without speculation. A drafter helps all members alike.
Without one, the batch stops looking when a member that has nothing to copy falls behind.
"""

from collections.abc import Sequence

from kapitsad.scheduler.budget.budget import KfBudget
from kapitsad.scheduler.seq import Seq

_ALLOWANCE = 0.008
"""The share of a sequence's time that it may lose to the others' drafts."""


def is_anyone_behind(members: Sequence[Seq]) -> bool:
    """This may be asked before every step, so it starts with the members that had nothing to copy the last time."""
    behind = sorted((seq for seq in members if seq.lead_steps < 0), key=lambda seq: seq.sources.was_promising)
    return not all(seq.sources.is_promising(seq.tokens) for seq in behind)


def lend(members: Sequence[Seq]) -> None:
    """After a plain step, add each member's allowance to its lead."""
    for seq in members:
        seq.lead_steps += _ALLOWANCE


def settle(members: Sequence[Seq], member_tokens: Sequence[int], cycle_ms: float, budget: KfBudget) -> None:
    """After a cycle that looked, add to each member's lead the tokens that it got, less the time that they took.

    Another member's extra token counts too: that member leaves a step sooner, which then saves the price of a row.
    That price is taken near the batch's size, where a GPU's rows are all but free.
    """
    count = len(members)
    if count < 2:
        return
    plain_ms, pass_ms = budget.plain_ms(count), budget.costs[count].estimates_ms([count, 2 * count])
    row_steps = min(max(pass_ms[2 * count] - pass_ms[count], 0) / plain_ms, 1) / count
    extra_tokens = sum(member_tokens) - count
    for seq, tokens in zip(members, member_tokens, strict=True):
        seq.lead_steps += tokens - cycle_ms / plain_ms + (extra_tokens - tokens + 1) * row_steps
